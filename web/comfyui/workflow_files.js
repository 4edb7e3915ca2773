// Recognizes the dropped files that ComfyUI opens as workflows.

import { app } from "../../../scripts/app.js";
import { MAX_JSON_LENGTH } from "../editor/limits.js";

/** By MIME type, the name of the frontend's function that reads an image's metadata. */
const METADATA_READERS = {
  "image/png": "getPngMetadata",
  "image/webp": "getWebpMetadata",
  "image/avif": "getAvifMetadata",
};

async function hasEmbeddedWorkflow(file) {
  // Importing scripts/pnginfo.js, which has the same functions, logs a warning.
  const metadata = await window.comfyAPI.pnginfo[METADATA_READERS[file.type]]?.(file).catch(() => undefined);
  return Object.keys(metadata ?? {}).some((key) => /^(workflow|prompt)$/i.test(key));
}

/** Accepts the saved format and the API format. */
async function isWorkflowJson(file) {
  try {
    const text = file.size <= MAX_JSON_LENGTH ? await file.text() : "";
    // The first test avoids parsing a large annotation file.
    const value = /"(nodes|class_type)"/.test(text) && JSON.parse(text);
    return (Array.isArray(value.nodes) && "version" in value) || app.isApiJson(value);
  } catch {
    return false;
  }
}

/** Opens `file` in a new tab if it is a workflow or an image with one. Returns whether it did. */
export async function openWorkflowFile(file) {
  const isImage = file.type.startsWith("image/");
  if (!(await (isImage ? hasEmbeddedWorkflow(file) : isWorkflowJson(file)))) return false;
  // ComfyUI selects its parser by the MIME type, which pasted text lacks.
  await app.handleFile(isImage ? file : new File([file], file.name, { type: "application/json" }), "file_drop");
  return true;
}
