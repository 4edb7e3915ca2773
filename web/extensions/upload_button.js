// Adds a button to Layout Import that uploads a file to ComfyUI's input directory and selects it.

import { api } from "../../../scripts/api.js";
import { app } from "../../../scripts/app.js";
import { uploadFile } from "../comfyui/api_client.js";
import { findWidget } from "../comfyui/graph_traversal.js";
import { openWorkflowFile } from "../comfyui/workflow_files.js";
import { captureGraphChange, showErrorToast } from "../comfyui/workspace.js";
import { classifyFiles } from "../editor/file_drop.js";
import { isMediaFile, openFileDialog } from "../shared/dom.js";
import { EditorError } from "../shared/errors.js";
// The frontend loads extensions concurrently. This import registers the report first, so the button is always below it.
import "./report_widget.js";

const NODE_TYPE = "LayoutControlImport";

async function fetchFileOptions() {
  const definitions = await (await api.fetchApi(`/object_info/${NODE_TYPE}`)).json();
  return definitions[NODE_TYPE].input.optional.file[1].options;
}

async function selectLayoutFile(node, file) {
  const { name: fileName, error } = await uploadFile(file);
  if (error) return showErrorToast(`Upload of ${file.name} failed`, error);
  const fileOptions = await fetchFileOptions();
  if (!fileOptions.includes(fileName)) {
    const { message } = new EditorError("unsupported_file_extension", { fileName });
    return showErrorToast(`${fileName} was not selected`, message);
  }
  const fileWidget = findWidget(node, "file");
  fileWidget.options.values = fileOptions;
  fileWidget.value = fileName;
  fileWidget.callback?.(fileName);
  // The node raises an error if both `text` and `file` are set.
  findWidget(node, "text").value = "";
  app.canvas.setDirty(true);
  captureGraphChange();
}

/** The node has no use for an image, so that goes to a new Load Image node. */
async function importDroppedFiles(node, files) {
  const { error, image, annotations, classList } = classifyFiles(files);
  if (error) return showErrorToast("No file was selected", error.message);
  if (annotations && (await openWorkflowFile(annotations))) return;
  if (classList) findWidget(node, "class_names").value = await classList.text();
  if (annotations) await selectLayoutFile(node, annotations);
  else captureGraphChange();
  if (image) await app.handleFile(image, "file_drop");
}

app.registerExtension({
  name: "LayoutControl.Upload",
  nodeCreated(node) {
    if (node.comfyClass !== NODE_TYPE) return;
    const selectFile = () => openFileDialog((file) => selectLayoutFile(node, file));
    // The option excludes the button from the API prompt, and the property excludes it from the saved workflow.
    const button = node.addWidget("button", "choose file to upload", null, selectFile, { serialize: false });
    button.serialize = false;
    node.onDragOver = ({ dataTransfer }) => dataTransfer.types.includes("Files");
    node.onDragDrop = ({ dataTransfer }) => {
      const files = [...dataTransfer.files];
      const hasLayoutFile = !files.every(isMediaFile);
      if (hasLayoutFile) importDroppedFiles(node, files);
      return hasLayoutFile;
    };
  },
});
