// The text of every error and warning that originates in the frontend. The server formats its own.

const formatInteger = (value) => value.toLocaleString("en");
const formatSize = (size) => size.join(" x ");

/** For each code, a function from the fields to the message. */
const MESSAGE_FORMATTERS = {
  // Layout JSON
  unsupported_version: ({ version, maxVersion }) =>
    `"version" is ${version}, but the editor supports versions 1 to ${maxVersion}. Update Layout Control.`,
  too_many_regions: ({ count, limit }) =>
    `"regions" has ${formatInteger(count)} items, but the limit is ${formatInteger(limit)}. Remove some regions.`,
  invalid_shape: ({ index }) =>
    `Region ${index + 1} has no valid shape. Set its "box", "strokes" or "mask" to finite coordinates.`,
  missing_canvas_size: ({ index, bounds }) =>
    `Region ${index + 1} has the pixel coordinates [${bounds.join(", ")}]. Set the layout's "width" and "height".`,

  // Editing
  too_many_copies: ({ count, limit }) =>
    `The layout would have ${formatInteger(count)} regions, but the limit is ${formatInteger(limit)}. Copy fewer.`,

  // The `layout` widget
  layout_input_linked: () =>
    "The layout input is linked to a text output, so the editor is read-only. Disconnect it to draw here. " +
    "To edit another node's layout, link that to start_from.",
  layout_loading: () => "Loading the layout...",
  invalid_layout_value: ({ reason }) =>
    `The layout value cannot be displayed: ${reason} The value is unchanged. Drawing here replaces it.`,

  // Importing a file
  file_too_large: ({ size, limit }) =>
    `The file size is ${formatInteger(size)} bytes, but the limit is ${formatInteger(limit)}. Split the file.`,
  multiple_files: ({ imageCount, annotationCount }) =>
    `The image count is ${imageCount} and the annotation file count is ${annotationCount}, but the limit is 1 of ` +
    "each, and 1 class list named classes.txt or data.yaml. Open one image's files at a time.",
  class_list_alone: ({ fileName }) => `${fileName} is a class list. Open it together with a label file.`,
  unreadable_image: ({ fileName }) => `The browser cannot decode ${fileName}. Convert it to PNG, JPEG or WebP.`,
  no_regions: ({ format }) => `The input has 0 regions (format: ${format}). Open a file with at least 1 region.`,
  aspect_ratio_mismatch: ({ imageSize, canvasSize }) =>
    `The file's image size is ${formatSize(imageSize)}, so its regions are stretched to the editor's ` +
    `${formatSize(canvasSize)}. Set width and height to the file's aspect ratio to avoid this.`,
  unsupported_file_extension: ({ fileName }) =>
    `Layout Import does not support the extension of ${fileName}. Rename the file to end in .txt or .json.`,

  // Requests and browser storage
  http_error: ({ route, status, statusText }) =>
    `POST ${route} returned HTTP ${status} (${statusText}). See the ComfyUI server log for the cause.`,
  network_error: ({ route }) =>
    `POST ${route} failed without a valid response. Check that ComfyUI is running and that the file is readable.`,
  editor_not_in_prompt: ({ executionId }) =>
    `Layout Editor (node ${executionId}) is muted or bypassed. Enable the node, then press Fetch again.`,
  history_request_failed: ({ route }) =>
    `GET ${route} failed, so the warnings and reports of cached nodes are missing. Reload the page and run again.`,
  storage_write_failed: ({ key }) =>
    `Writing localStorage key ${key} failed, so a reload will discard the last result. Free some browser storage.`,
};

/** An error or a warning. `code` identifies it, and `fields` has the values in its message. */
export class EditorError extends Error {
  name = "EditorError";

  constructor(code, fields = {}) {
    super(MESSAGE_FORMATTERS[code](fields));
    this.code = code;
    this.fields = fields;
  }
}

/** Logs a warning to the console, with the exception that caused it. */
export function logWarning(code, fields, cause) {
  console.warn(`Layout Control: ${MESSAGE_FORMATTERS[code](fields)}`, cause);
}
