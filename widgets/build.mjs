// Builds the widget's bundle and the JupyterLab extension, with their dependencies' licence notices.
import { execFileSync } from "node:child_process";
import { copyFile, readFile, rm, writeFile } from "node:fs/promises";
import { build } from "esbuild";

const OUTPUT_DIRECTORY = "../graphlab/ui/static";
/** The input of JupyterLab's builder. labextension/package.json names it, and the output. */
const EXTENSION_LIBRARY_DIRECTORY = "labextension/lib";
const EXTENSION_OUTPUT_DIRECTORY = "labextension/dist";
const NOTICES_FILE = "THIRD_PARTY_NOTICES.txt";
const BANNER = `/*! graphlab. Contains dagre (MIT): see ${NOTICES_FILE} */`;

function findBundledPackages(metafile) {
  const packageNames = new Set();
  for (const inputPath of Object.keys(metafile.inputs)) {
    const match = inputPath.match(/node_modules\/((@[^/]+\/)?[^/]+)/);
    if (match) packageNames.add(match[1]);
  }
  return packageNames;
}

async function readLicenceNotice(packageName) {
  const directory = `node_modules/${packageName}`;
  const manifest = JSON.parse(await readFile(`${directory}/package.json`, "utf8"));
  const licenceText = await readFile(`${directory}/LICENSE`, "utf8");
  const heading = `${packageName} ${manifest.version} (${manifest.license})`;
  return `${heading}\nSource: ${manifest.repository.url}\n\n${licenceText}`;
}

const sharedOptions = {
  bundle: true,
  format: "esm",
  banner: { js: BANNER },
};

async function buildWidget() {
  const { metafile } = await build({
    ...sharedOptions,
    entryPoints: ["src/index.ts"],
    outdir: OUTPUT_DIRECTORY,
    minify: true,
    metafile: true,
  });
  const notices = ["graphlab's front end contains the following software, unmodified."];
  for (const packageName of findBundledPackages(metafile)) {
    notices.push(await readLicenceNotice(packageName));
  }
  await writeFile(`${OUTPUT_DIRECTORY}/${NOTICES_FILE}`, notices.join("\n\n"));
}

async function buildExtension() {
  await rm(EXTENSION_LIBRARY_DIRECTORY, { recursive: true, force: true });
  await build({
    ...sharedOptions,
    entryPoints: { plugins: "src/lab/index.ts", style: "src/styles/index.css" },
    outdir: EXTENSION_LIBRARY_DIRECTORY,
    splitting: true,
    external: ["@jupyterlab/*", "@lumino/*"],
  });
  const builderArguments = [
    "node_modules/@jupyter/builder/lib/build-labextension.js",
    "--core-package-file=node_modules/@jupyterlab/core-meta/core.package.json",
    "labextension",
  ];
  execFileSync(process.execPath, builderArguments, { stdio: "pipe" });
  const noticesPath = `${OUTPUT_DIRECTORY}/${NOTICES_FILE}`;
  await copyFile(noticesPath, `${EXTENSION_OUTPUT_DIRECTORY}/${NOTICES_FILE}`);
}

await buildWidget();
await buildExtension();
