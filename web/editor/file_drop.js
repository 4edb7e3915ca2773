// Decides whether the editor or ComfyUI handles a drop or a paste, and what each of the files is.

import { EditorError } from "../shared/errors.js";
import { isTextField } from "./keyboard_input.js";

/** ComfyUI puts copied nodes on the clipboard as HTML with this attribute. */
const COPIED_NODES_MARKER = "data-metadata=";
/** A tile of Media Assets has its file name in JSON of this type. Its URL may have only an asset id. */
const ASSET_INFO_TYPE = "application/x-comfy-asset-info";
/** The names of class lists. A pattern applies only if the earlier ones match no file. */
const CLASS_LIST_NAMES = [/\.(names|labels)$|^(classes\b.*\.txt|data\b.*\.ya?ml)$/i, /\.ya?ml$|class|names/i, /label/i];

const isImageFile = (file) => file.type.startsWith("image/");

/** Video, audio, latents, models and meshes, for which ComfyUI adds a node or opens a workflow. */
const isGraphFile = ({ type, name }) => /^(video|audio)\//.test(type) || /\.(latent|safetensors|glb)$/i.test(name);

function findClassList(textFiles) {
  // Beside another file, a vaguer name is enough.
  for (const pattern of textFiles.length > 1 ? CLASS_LIST_NAMES : CLASS_LIST_NAMES.slice(0, 1)) {
    const matches = textFiles.filter(({ name }) => pattern.test(name));
    if (matches.length === 1) return matches[0];
  }
}

/** Returns `{ image, annotations, classList }`, each a file or undefined, or `{ error }` if there are too many. */
export function classifyFiles(files) {
  const images = files.filter(isImageFile);
  const textFiles = files.filter((file) => !isImageFile(file));
  const classList = findClassList(textFiles);
  const annotationFiles = textFiles.filter((file) => file !== classList);
  if (images.length < 2 && annotationFiles.length < 2) {
    return { image: images[0], annotations: annotationFiles[0], classList };
  }
  const fields = { imageCount: images.length, annotationCount: annotationFiles.length };
  return { error: new EditorError("multiple_files", fields) };
}

/** Returns `{ url, fileName }` if `link` is the URL of an image on this server, as for a tile of Media Assets. */
function parseImageLink(link, assetInfo) {
  const url = URL.parse(link);
  if (url?.origin !== location.origin) return undefined;
  const fileName = url.searchParams.get("filename") ?? JSON.parse(assetInfo || "{}").filename;
  return /\.(png|jpe?g|webp|avif|gif)$/i.test(fileName) ? { url, fileName } : undefined;
}

async function downloadImage({ url, fileName }) {
  const blob = await (await fetch(url)).blob();
  return new File([blob], fileName, { type: blob.type });
}

/** Imports a drop or a paste, unless it is text for a field, or something that only the graph can use. */
export async function handleDataTransfer(editor, event, dataTransfer) {
  const files = [...dataTransfer.files];
  const isDrop = event.type === "drop";
  const link = isDrop && !files.length ? dataTransfer.getData("text/uri-list") : "";
  const imageLink = parseImageLink(link, dataTransfer.getData(ASSET_INFO_TYPE));
  const isForGraph = files.length ? files.every(isGraphFile) : link && !imageLink;
  if (isForGraph || dataTransfer.getData("text/html").includes(COPIED_NODES_MARKER)) return;
  const text = dataTransfer.getData("text/plain");
  // A spreadsheet puts an image of the copied cells on the clipboard beside their text.
  const isText = files.length ? !isDrop && text.includes("\t") : !link;
  if (isText && isTextField(event.target)) return event.stopPropagation();
  if (isText && !text.trim()) return;
  event.preventDefault();
  event.stopPropagation();
  editor.focusCanvas();
  if (imageLink) files.push(await downloadImage(imageLink));
  const inputFiles = isText ? [new File([text], "Pasted text")] : files;
  editor.importDialog.importFiles(inputFiles, { opensEmbeddedWorkflow: isDrop && !event.altKey });
}
