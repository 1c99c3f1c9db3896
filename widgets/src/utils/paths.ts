/** Both arguments are relative to the same root, with "/" as the separator. */
export function getRelativePath(directory: string, path: string): string {
  const directoryParts = directory.split("/").filter(Boolean);
  const pathParts = path.split("/");
  while (directoryParts.length > 0 && directoryParts[0] === pathParts[0]) {
    directoryParts.shift();
    pathParts.shift();
  }
  return [...directoryParts.map(() => ".."), ...pathParts].join("/") || ".";
}
