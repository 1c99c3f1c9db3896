import type { Transport } from "../transport.ts";
import { createButton, createDisclosure } from "../utils/components.ts";
import { createElement } from "../utils/dom.ts";

/** The Python that does what has been done so far. Its last line is the latest action. */
export function renderScriptDrawer(transport: Transport): HTMLElement {
  const code = createElement("pre.code", { ariaLabel: "Python code" });
  const copyButton = createButton("Copy", "Copy the Python", () =>
    navigator.clipboard.writeText(transport.getTrait("_script")),
  );
  // The clipboard is available only over HTTPS and on localhost.
  copyButton.hidden = !isSecureContext;
  const drawer = createDisclosure("Python for these actions", copyButton, code);
  drawer.classList.add("gl-script");

  function showScript(): void {
    code.textContent = transport.getTrait("_script");
    code.scrollTop = code.scrollHeight;
  }

  drawer.ontoggle = showScript;
  transport.observeTrait("_script", showScript);
  return drawer;
}
