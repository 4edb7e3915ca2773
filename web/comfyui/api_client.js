// Requests to the ComfyUI server.

import { api } from "../../../scripts/api.js";
import { app } from "../../../scripts/app.js";
import { serializeLayout } from "../editor/layout_json.js";
import { EditorError } from "../shared/errors.js";

/** The id of the output node that Fetch adds to its prompt. */
const FETCH_TARGET_ID = "layout_control_fetch";

/** `image` is `{ filename, subfolder, type }` or undefined. */
export const getImageUrl = (image) => image && api.apiURL(`/view?${new URLSearchParams(image)}`);

function createErrorReply(code, fields) {
  return { error: new EditorError(code, fields).message, code, fields };
}

/** Returns the JSON reply. After any failure it is `{ error, code, fields }`, where `error` is the message. */
export async function postForm(route, formFields) {
  const body = new FormData();
  for (const [name, value] of Object.entries(formFields)) if (value !== undefined) body.append(name, value);
  try {
    const response = await api.fetchApi(route, { method: "POST", body });
    if (response.ok) return await response.json();
    return createErrorReply("http_error", { route, status: response.status, statusText: response.statusText });
  } catch {
    return createErrorReply("network_error", { route });
  }
}

/** Stores `file` in the input directory, under another name if its own is taken. Returns `{ name }` or `{ error }`. */
export function uploadFile(file) {
  // Despite its name, this route accepts any file type. `/view` rejects a name with consecutive dots.
  return postForm("/upload/image", { image: new File([file], file.name.replaceAll(/\.{2,}/g, ".")) });
}

/** Queues a partial execution of one editor and the nodes upstream of it. */
export async function queueUpstreamNodes(executionId) {
  const { output, workflow } = await app.graphToPrompt();
  if (!output[executionId]) throw new EditorError("editor_not_in_prompt", { executionId });
  // The editor's layout may have unnamed regions, which would fail the run.
  output[executionId].inputs.layout = serializeLayout({ regions: [] });
  output[FETCH_TARGET_ID] = { class_type: "LayoutControlFetch", inputs: { layout: [executionId, 0] } };
  await api.queuePrompt(0, { output, workflow }, { partialExecutionTargets: [FETCH_TARGET_ID] });
}
