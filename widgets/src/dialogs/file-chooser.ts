import type { Transport } from "../transport.ts";
import { createHint, createPagedList, createResultMessage } from "../utils/components.ts";
import { createElement, replaceChildren } from "../utils/dom.ts";
import { formatQuantity } from "../utils/formatting.ts";

const PAGE_SIZE = 200;

interface DirectoryEntry {
  name: string;
  path: string;
  is_directory: boolean;
  size: number;
}

/** The response to the "list_directory" request. */
interface DirectoryListing {
  path: string;
  entries: DirectoryEntry[];
}

interface Listeners {
  onChooseFile: (path: string) => void;
  onEnterDirectory: (path: string) => void;
}

/** Lists the files of the kernel's machine, starting in its working directory. */
export function renderFileChooser(transport: Transport, listeners: Listeners): HTMLElement {
  const list = createElement("div.files", { tabIndex: -1 }, createHint("Waiting for the kernel…"));

  async function showDirectory(path: string): Promise<void> {
    try {
      const [listing] = await transport.sendRequest<DirectoryListing>("list_directory", { path });
      if (list.contains(document.activeElement)) list.focus();
      replaceChildren(list, createPagedList(listing.entries, renderEntry, PAGE_SIZE));
    } catch (error) {
      list.prepend(createResultMessage(false, (error as Error).message));
    }
    list.scrollTop = 0;
  }

  function chooseEntry({ path, is_directory: isDirectory }: DirectoryEntry): void {
    if (isDirectory) {
      listeners.onEnterDirectory(path);
      showDirectory(path);
    } else {
      listeners.onChooseFile(path);
    }
  }

  function renderEntry(entry: DirectoryEntry): HTMLElement {
    const name = entry.is_directory ? `${entry.name}/` : entry.name;
    return createElement(
      "button.row",
      { type: "button", ariaLabel: name, onclick: () => chooseEntry(entry) },
      createElement(entry.is_directory ? "b" : "span", {}, name),
      !entry.is_directory && createElement("small", {}, formatQuantity(entry.size, "B")),
    );
  }

  showDirectory(".");
  return list;
}
