// Resolves an editor's `width`, `height` and `image` inputs: from the graph where possible, else from the last run.

import { MAX_CANVAS_SIDE } from "../editor/limits.js";
import { clamp, isJsonEqual } from "../shared/values.js";
import { getImageUrl } from "./api_client.js";
import { EDITOR_NODE_TYPE, findInputOrigin, findWidget, getEditorKey } from "./graph_traversal.js";
import { computeInputStamp } from "./input_stamps.js";
import { loadRunResult } from "./result_storage.js";
import { getActiveWorkflow } from "./workspace.js";

export const SIZE_INPUT_NAMES = ["width", "height"];
const CANVAS_SIDE_STEP = 8;
const DEFAULT_CANVAS_SIDE = 512;
/** The unit of Resolution Selector's `megapixels`. */
const MEGAPIXEL = 1024 * 1024;
const MAX_CACHED_IMAGE_SIZES = 200;
/** The value of Load Image's widget: "subfolder/filename [type]", where only the filename is required. */
const ANNOTATED_FILE_PATH = /^(?:(.*)\/)?(.*?)(?: \[(input|output|temp)\])?$/s;

const imageSizesByUrl = new Map();

function getFileUrl(filePath) {
  if (!filePath) return undefined;
  const [, subfolder = "", filename, type = "input"] = ANNOTATED_FILE_PATH.exec(filePath);
  return getImageUrl({ filename, subfolder, type });
}

/** Returns the URL of the selected file if `origin` is the image output of a Load Image node. */
function getLoadImageUrl(origin) {
  const node = origin?.slot === 0 && origin.nodePath.at(-1);
  return getFileUrl(node?.type === "LoadImage" && findWidget(node, "image").value);
}

/** Returns `[width, height]`, or undefined until the image has loaded. The first call starts the download. */
function getImageSize(url) {
  if (url && !imageSizesByUrl.has(url)) {
    if (imageSizesByUrl.size > MAX_CACHED_IMAGE_SIZES) imageSizesByUrl.clear();
    imageSizesByUrl.set(url, undefined);
    const image = Object.assign(new Image(), { src: url });
    image.onload = () => imageSizesByUrl.set(url, [image.naturalWidth, image.naturalHeight]);
  }
  return imageSizesByUrl.get(url);
}

/** Returns the value of a widget or a primitive node behind the input `name`, or undefined if there is none. */
function resolveConstant(nodePath, name) {
  let origin = findInputOrigin(nodePath, name);
  const visitedNodes = new Set();
  while (origin && !origin.widget) {
    const node = origin.nodePath.at(-1);
    if (!node.type.startsWith("Primitive") || visitedNodes.has(node)) return undefined;
    visitedNodes.add(node);
    origin = findInputOrigin(origin.nodePath, "value");
  }
  return origin?.widget.value;
}

/** Returns the `[width, height]` that Resolution Selector outputs, with NaN if only a run can compute it. */
function computeSelectedResolution(nodePath) {
  const [aspectRatio, megapixels, multiple] = ["aspect_ratio", "megapixels", "multiple"].map((name) =>
    resolveConstant(nodePath, name),
  );
  const [, ratioWidth, ratioHeight] = /^(\d+):(\d+)/.exec(aspectRatio) ?? [];
  const scale = Math.sqrt((megapixels * MEGAPIXEL) / (ratioWidth * ratioHeight));
  return [ratioWidth, ratioHeight].map((ratio) => Math.round((ratio * scale) / multiple) * multiple);
}

/** For each node type whose outputs start with a width and a height, a function that computes both without a run. */
const SIZE_RESOLVERS = {
  GetImageSize: (nodePath) => getImageSize(getLoadImageUrl(findInputOrigin(nodePath, "image"))),
  ResolutionSelector: computeSelectedResolution,
};

/** Returns `{ value, needsRun, isStale }` for an editor's width (`axis` 0) or height. */
function resolveCanvasSide(nodePath, axis, visitedKeys = new Set()) {
  const name = SIZE_INPUT_NAMES[axis];
  const editorKey = getEditorKey(nodePath);
  const origin = findInputOrigin(nodePath, name);
  const originType = !origin.widget && origin.nodePath.at(-1).type;
  if (originType === EDITOR_NODE_TYPE && !visitedKeys.has(editorKey)) {
    // An editor's outputs are `layout`, `width` and `height`.
    return resolveCanvasSide(origin.nodePath, origin.slot - 1, visitedKeys.add(editorKey));
  }
  const value = Number(SIZE_RESOLVERS[originType]?.(origin.nodePath)?.[origin.slot] ?? resolveConstant(nodePath, name));
  if (value) return { value };
  const { size, sizeStamps } = loadRunResult(getActiveWorkflow(), editorKey);
  return {
    value: size?.[axis] || findWidget(nodePath.at(-1), name).value || DEFAULT_CANVAS_SIDE,
    needsRun: true,
    isStale: sizeStamps?.[axis] !== computeInputStamp(nodePath, name),
  };
}

const resolveCanvasSides = (nodePath) => SIZE_INPUT_NAMES.map((_, axis) => resolveCanvasSide(nodePath, axis));

/** Returns the canvas size of the editor in `start_from`, if that is an editor and its size is current. */
function resolveSourceSize(nodePath) {
  const sourcePath = findInputOrigin(nodePath, "start_from")?.nodePath;
  const sides = sourcePath?.at(-1).type === EDITOR_NODE_TYPE ? resolveCanvasSides(sourcePath) : undefined;
  return sides?.some(({ isStale }) => isStale) ? undefined : sides?.map(({ value }) => value);
}

export function roundCanvasSide(side, step = CANVAS_SIDE_STEP) {
  return clamp(Math.round(side / step) * step, step, MAX_CANVAS_SIDE);
}

/** Returns whether an editor's `width` and `height` are both widgets, and not linked to outputs. */
export const hasSizeWidgets = (nodePath) => SIZE_INPUT_NAMES.every((name) => findInputOrigin(nodePath, name).widget);

/**
 * Returns `{ canvasSize, isSizeStale, suggestedSize, backdropMode, backdropUrl, hasBackdropFile, needsRun }`.
 * `suggestedSize` is the rounded size of the dropped image, the input image or the source editor, if it differs from
 * `canvasSize` and can be applied. `needsRun` is true if any input is known only from a run.
 */
export function resolveInputs(nodePath, runResult) {
  const { backdrop, backdrop_file } = nodePath.at(-1).properties;
  const sides = resolveCanvasSides(nodePath);
  const canvasSize = sides.map(({ value }) => value);

  const imageOrigin = findInputOrigin(nodePath, "image");
  const loadImageUrl = getLoadImageUrl(imageOrigin);
  const urlsByMode = {
    input: imageOrigin && (loadImageUrl ?? getImageUrl(runResult.input)),
    result: getImageUrl(runResult.result),
    file: getFileUrl(backdrop_file),
  };
  const backdropMode = backdrop ?? (imageOrigin ? "input" : "result");
  const imageSize = getImageSize(backdropMode === "file" ? urlsByMode.file : urlsByMode.input);
  const roundedSize = (imageSize ?? resolveSourceSize(nodePath))?.map((side) => roundCanvasSide(side));
  return {
    canvasSize,
    isSizeStale: sides.some(({ isStale }) => isStale),
    suggestedSize: hasSizeWidgets(nodePath) && !isJsonEqual(roundedSize, canvasSize) ? roundedSize : undefined,
    backdropMode,
    backdropUrl: urlsByMode[backdropMode],
    hasBackdropFile: Boolean(backdrop_file),
    needsRun: sides.some(({ needsRun }) => needsRun) || Boolean(imageOrigin && !loadImageUrl),
  };
}

/**
 * When the editor `node` gets a `start_from` link from another editor, links `width` and `height` to that editor too,
 * unless the user has already drawn in `node` or set its size.
 */
export function linkSizeToSource(node) {
  const source = node.getInputNode(node.findInputSlot("start_from"));
  const inputSpecs = node.constructor.nodeData.input.required;
  const isDefault = (name) => findWidget(node, name).value === inputSpecs[name][1].default;
  const isUntouched = (name) => isDefault(name) && !node.isInputConnected(node.findInputSlot(name));
  if (source?.type !== EDITOR_NODE_TYPE || ![...SIZE_INPUT_NAMES, "layout"].every(isUntouched)) return;
  for (const name of SIZE_INPUT_NAMES) source.connect(name, node, name);
}
