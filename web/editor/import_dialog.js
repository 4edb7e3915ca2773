// Imports files or pasted text with the server's parsers, and asks for the import options that they need.

import { createButton, createElement } from "../shared/dom.js";
import { EditorError } from "../shared/errors.js";
import { formatCount, isJsonEqual } from "../shared/values.js";
import { classifyFiles } from "./file_drop.js";
import { combineLayouts, parseLayoutDocument } from "./layout_json.js";
import { MAX_JSON_LENGTH, MAX_REGIONS } from "./limits.js";
import { CAPTION_HINT } from "./prompt_panel.js";

/** A smaller relative difference between two aspect ratios is not visible. */
const ASPECT_RATIO_TOLERANCE = 0.02;
const MAX_QUOTED_LENGTH = 60;

const createLabel = (text, control) => createElement("label", {}, text, control);
const createIntegerInput = (properties) => createElement("input", { type: "number", required: true, ...properties });
const createSubmitButton = (text, properties) => createElement("button", properties, text);

function createImageIndexField(imageCount, value) {
  const onchange = ({ target }) => target.form.requestSubmit();
  const input = createIntegerInput({ name: "index", value, min: 0, max: imageCount - 1, onchange });
  return createLabel(`Image index (0 to ${imageCount - 1})`, input);
}

const createOptions = (values) => values.map((value) => new Option(value));

/** For each `needs` value in a server reply, a function that returns the form elements for that option. */
const OPTION_FIELD_FACTORIES = {
  canvas: ({ canvasSize: [width, height] }) => [
    createElement("p", {}, "The coordinates are not fractions. Enter the canvas size that they refer to."),
    createLabel("Canvas width", createIntegerInput({ name: "width", value: width, min: 1 })),
    createLabel("Canvas height", createIntegerInput({ name: "height", value: height, min: 1 })),
  ],
  order: ({ orders }) => [
    createLabel("Coordinate order of each box", createElement("select", { name: "order" }, ...createOptions(orders))),
  ],
  units: ({ units, needs }) => {
    const options = [...(needs === "units" ? [] : [new Option("auto", "")]), ...createOptions(units)];
    return [createLabel("Units of the coordinates", createElement("select", { name: "units" }, ...options))];
  },
  index: ({ fields }) => [createImageIndexField(fields.count, 0)],
  names: () => [
    createLabel(
      "The boxes have no class names. List the classes, one per line.",
      createElement("textarea", { name: "names", required: true }),
    ),
  ],
};

/** Returns a warning if the two `[width, height]` sizes have different aspect ratios. */
function checkAspectRatio(imageSize, canvasSize) {
  if (!imageSize) return undefined;
  const stretchFactor = (imageSize[0] * canvasSize[1]) / (imageSize[1] * canvasSize[0]);
  const isStretched = Math.abs(stretchFactor - 1) > ASPECT_RATIO_TOLERANCE;
  return isStretched ? new EditorError("aspect_ratio_mismatch", { imageSize, canvasSize }) : undefined;
}

/** Returns an error if the files cannot be imported. Either may be undefined. */
function checkFiles(annotations, classList) {
  if (!annotations) return classList && new EditorError("class_list_alone", { fileName: classList.name });
  const { size } = annotations;
  return size > MAX_JSON_LENGTH ? new EditorError("file_too_large", { size, limit: MAX_JSON_LENGTH }) : undefined;
}

/** Returns `[width, height]` after the EXIF orientation, or undefined if the browser cannot decode `file`. */
async function readImageSize(file) {
  const image = Object.assign(new Image(), { src: URL.createObjectURL(file) });
  await new Promise((resolve) => (image.onload = image.onerror = resolve));
  URL.revokeObjectURL(image.src);
  return image.naturalWidth ? [image.naturalWidth, image.naturalHeight] : undefined;
}

function describeCaption(importedCaption, previousCaption) {
  if (!importedCaption) return previousCaption && "The input has no caption, so the earlier one was kept.";
  const ellipsis = importedCaption.length > MAX_QUOTED_LENGTH ? "..." : "";
  return `Caption: "${importedCaption.slice(0, MAX_QUOTED_LENGTH)}${ellipsis}". ${CAPTION_HINT}`;
}

export class ImportDialog {
  element = createElement("form", { className: "lc-import-dialog", hidden: true });
  #store;
  #session;
  #message = createElement("p", { role: "alert" });
  #optionFields = createElement("div");
  #buttonBar = createElement("div", { className: "lc-toolbar" });
  /**
   * `{ image, annotations, classList, imageSize, requestedOptions, previousLayout, importedValue }`, where the first
   * three are files. `requestedOptions` has the names of the options in the form, and `importedValue` is the store's
   * value after the import succeeded.
   */
  #activeImport;

  constructor(store, session) {
    this.#store = store;
    this.#session = session;
    this.element.append(this.#optionFields, this.#message, this.#buttonBar);
    this.element.onsubmit = (event) => {
      event.preventDefault();
      this.#submitImport();
    };
    store.addUpdateListener(() => {
      const importedValue = this.#activeImport?.importedValue;
      if (importedValue && importedValue !== store.value) this.closeDialog();
    });
  }

  /**
   * Imports an image as the backdrop, an annotation file and a class list, or any of these. A single workflow file goes
   * to ComfyUI, and so does a single image with a workflow if `opensEmbeddedWorkflow` is set.
   */
  async importFiles(files, { opensEmbeddedWorkflow = false } = {}) {
    const { error, image, annotations, classList } = classifyFiles(files);
    if (classList && files.length === 1 && this.#activeImport?.annotations) {
      this.#activeImport.classList = classList;
      const namesField = this.element.elements.names;
      if (namesField) Object.assign(namesField, { value: "", required: false });
      return this.#submitImport();
    }
    this.closeDialog();
    const fileError = error ?? checkFiles(annotations, classList);
    if (fileError) return this.showError(fileError);
    const previousLayout = this.#store.committedLayout;
    const activeImport = { image, annotations, classList, requestedOptions: new Set(), previousLayout };
    this.#activeImport = activeImport;
    // Decoding comes first, because frontend 1.47 never finishes reading the metadata of a truncated PNG.
    const imageSize = image && (await readImageSize(image));
    if (image && !imageSize) return this.showError(new EditorError("unreadable_image", { fileName: image.name }));
    activeImport.imageSize = imageSize;
    const mayBeWorkflow = annotations || opensEmbeddedWorkflow;
    if (mayBeWorkflow && (await this.#session.openWorkflowFile(annotations ?? image))) return this.closeDialog();
    const upload = image && (await this.#session.setBackdropFile(image));
    if (activeImport !== this.#activeImport) return;
    if (upload?.error) this.showError({ message: upload.error, code: upload.code });
    else if (annotations) this.#submitImport();
    else this.#reportBackdrop();
  }

  /** Gives the canvas the backdrop's aspect ratio. Returns a sentence if that changed its size. */
  #fitCanvasToBackdrop() {
    const { imageSize } = this.#activeImport;
    const previousSize = this.#session.canvasSize;
    if (checkAspectRatio(imageSize, previousSize)) this.#session.applyAspectRatio(imageSize);
    const { canvasSize } = this.#session;
    if (isJsonEqual(canvasSize, previousSize)) return undefined;
    return `The canvas is now ${canvasSize.join(" x ")}, to match the image's aspect ratio.`;
  }

  /** A canvas that has regions keeps its size, because another aspect ratio would distort them. */
  #reportBackdrop() {
    const activeImport = this.#activeImport;
    const sizeSentence = this.#store.regions.length ? undefined : this.#fitCanvasToBackdrop();
    const summary = `${activeImport.image.name} is the backdrop. It does not affect the generated image.`;
    activeImport.importedValue = this.#store.value;
    this.#showMessage([summary, sizeSentence].filter(Boolean).join(" "), []);
  }

  closeDialog() {
    this.#activeImport = undefined;
    this.element.hidden = true;
    this.#optionFields.replaceChildren();
  }

  /** Closes the dialog if the import has succeeded. It stays open while it asks for an option. */
  dismissResult() {
    if (this.#activeImport?.importedValue) this.closeDialog();
  }

  showError({ message, code }) {
    const buttons = this.#activeImport?.requestedOptions.size ? [createSubmitButton("Read")] : [];
    this.#showMessage(`Import failed: ${message}`, buttons, code);
  }

  #showMessage(message, buttons, code = "") {
    this.#message.textContent = message;
    this.#message.dataset.code = code;
    this.#buttonBar.replaceChildren(...buttons, createButton("Dismiss", "Esc", () => this.closeDialog()));
    this.element.hidden = false;
  }

  #addOptionFields(optionName, elements) {
    this.#activeImport.requestedOptions.add(optionName);
    this.#optionFields.append(...elements);
  }

  async #submitImport() {
    const activeImport = this.#activeImport;
    const options = Object.fromEntries(new FormData(this.element));
    const { image, annotations, classList, imageSize: [width, height] = [] } = activeImport;
    const formFields = { width, height, ...options, layout: annotations, image, names_file: classList };
    const reply = await this.#session.readLayoutFile(formFields);
    if (activeImport !== this.#activeImport) return;
    const canRequestOption = reply.needs in OPTION_FIELD_FACTORIES && !activeImport.requestedOptions.has(reply.needs);
    if (!reply.error) this.#applyImport(reply);
    else if (canRequestOption) this.#requestOption(reply);
    else this.showError({ message: reply.error, code: reply.code });
  }

  /** The units are offered together with the order, since an input that does not state one rarely states the other. */
  #requestOption(reply) {
    const context = { ...reply, canvasSize: this.#session.canvasSize };
    const elements = OPTION_FIELD_FACTORIES[reply.needs](context);
    this.#addOptionFields(reply.needs, elements);
    if (reply.units && !this.#activeImport.requestedOptions.has("units")) {
      this.#addOptionFields("units", OPTION_FIELD_FACTORIES.units(context));
    }
    // The labels of the other options explain why they are needed.
    const showsError = ["units", "index"].includes(reply.needs) || this.#activeImport.classList;
    this.#showMessage(showsError ? reply.error : "", [createSubmitButton("Read")], reply.code);
    const firstControl = elements.map((element) => element.control).find(Boolean);
    firstControl.focus({ preventScroll: true });
    firstControl.select?.();
  }

  #applyImport({ layout, format, warnings, pictureCount: imageCount, index, name: imageName, size: imageSize }) {
    const store = this.#store;
    const activeImport = this.#activeImport;
    const hasMultipleImages = imageCount > 1;
    const { previousLayout } = activeImport;
    const { regions, caption, documentFields } = parseLayoutDocument(layout);
    const isEmpty = !regions.length && !caption;
    if (isEmpty && !hasMultipleImages) return this.showError(new EditorError("no_regions", { format }));
    // While `importedValue` is set, any other value closes the dialog.
    activeImport.importedValue = undefined;
    const displayedCaption = caption || previousLayout.caption;
    store.commitChanges({ regions, caption: displayedCaption, documentFields, selection: [] });
    activeImport.importedValue = store.value;
    if (hasMultipleImages && !activeImport.requestedOptions.has("index")) {
      this.#addOptionFields("index", [createImageIndexField(imageCount, index)]);
    }

    const combinedLayout = combineLayouts(previousLayout, { regions, caption });
    const combineButton = createButton("Keep the earlier regions too", "", () => store.commitChanges(combinedLayout));
    combineButton.hidden = !previousLayout.regions.length || combinedLayout.regions.length > MAX_REGIONS;
    const resubmitButton = createSubmitButton("Read again", { hidden: !activeImport.requestedOptions.size });

    const imageLabel = hasMultipleImages ? [imageName, imageSize?.join(" x ")].filter(Boolean).join(", ") : "";
    const imageSuffix = imageLabel && ` from the image ${imageLabel}`;
    const summary = `Imported ${formatCount(regions.length, "region")} (${format})${imageSuffix}.`;
    const sizeSentence = this.#fitCanvasToBackdrop();
    const stretchWarning = checkAspectRatio(imageSize, this.#session.canvasSize);
    const captionSentence = describeCaption(caption, previousLayout.caption);
    const sentences = [summary, sizeSentence, captionSentence, ...warnings, stretchWarning?.message];
    this.#showMessage(sentences.filter(Boolean).join(" "), [resubmitButton, combineButton], stretchWarning?.code);
  }
}
