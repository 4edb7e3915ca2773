import { createElement } from "../shared/dom.js";
import { EditorError } from "../shared/errors.js";
import { CanvasView } from "./canvas_view.js";
import { createCommands } from "./commands.js";
import { handleDataTransfer } from "./file_drop.js";
import { ImportDialog } from "./import_dialog.js";
import { handleKeyDown, isTextField } from "./keyboard_input.js";
import { serializeForExport, serializeLayout, tryParseLayout } from "./layout_json.js";
import { MAX_REGIONS } from "./limits.js";
import { PointerInput } from "./pointer_input.js";
import { createPromptPanel } from "./prompt_panel.js";
import { createRegionList } from "./region_list.js";
import { createSourceStatusBar, createStatusBar } from "./status_bars.js";
import { EditorStore } from "./store.js";
import { createToolbar } from "./toolbar.js";

/** The clipboard type of copied regions. A paste appends those, whereas pasted text replaces the layout. */
const COPIED_REGIONS_TYPE = "application/x-layout-control-regions";

/**
 * The root component. It calls ComfyUI only through `session`, an `EditorSession`. The layout comes from `store`, and
 * the node's other inputs come through `renderInputs`.
 */
export class Editor {
  element = createElement("div", { className: "lc-editor" });
  store;
  canvasView;
  importDialog;
  pointerInput;
  commands;
  // ComfyUI ignores Ctrl+Z and Delete only while an input has the focus, and copies nodes only if it is no text input.
  #focusTarget = createElement("input", { type: "button", className: "lc-focus-target", ariaLabel: "Layout canvas" });
  #session;
  #container;
  #overlay;
  #phraseBeforeRename;

  constructor(session) {
    const store = new EditorStore(session);
    this.#session = session;
    this.store = store;
    this.canvasView = new CanvasView(store);
    this.importDialog = new ImportDialog(store, session);
    this.pointerInput = new PointerInput(this.canvasView, store, () => this.startRename());
    this.commands = createCommands(this, session);
    this.canvasView.element.append(this.#focusTarget);
    this.element.append(
      createToolbar(store, this.commands),
      createSourceStatusBar(store, session),
      this.canvasView.element,
      createStatusBar(this, session),
      createRegionList(store),
      createPromptPanel(store),
      this.importDialog.element,
    );
    this.#addFocusListeners();
    this.#addDropListeners();
    this.element.addEventListener("keydown", (event) => handleKeyDown(this, event));
    for (const type of ["keyup", "focusout"]) {
      this.element.addEventListener(type, ({ key = " " }) => key === " " && this.pointerInput.setPanKey(false));
    }
    this.canvasView.element.addEventListener("pointerdown", () => this.importDialog.dismissResult());
  }

  get isDragging() {
    return this.pointerInput.isActive;
  }

  /**
   * `resolvedInputs` is `{ canvasSize, isSizeStale, suggestedSize, backdropMode, backdropUrl, canFetch,
   * isLayoutLinked, sourceStatus }`. Sizes are `[width, height]` in pixels.
   */
  renderInputs(resolvedInputs) {
    this.element.inert = resolvedInputs.isLayoutLinked;
    this.store.setState({ inputs: resolvedInputs });
  }

  /** Makes the editor the only child of `container`. The container is empty while the editor is enlarged. */
  mountElement(container) {
    this.#container = container;
    const child = this.store.isEnlarged ? null : this.element;
    if (container.firstChild !== child) container.replaceChildren(...(child ? [child] : []));
  }

  unmountElement() {
    this.closeOverlay();
    this.element.remove();
  }

  focusCanvas() {
    this.#focusTarget.focus({ preventScroll: true });
  }

  /** Keeps the keyboard focus inside the editor after a click on any part of it. */
  #addFocusListeners() {
    const needsFocus = (target) => isTextField(target) || target.matches("select, label, [type=range]");
    const handlePointerDown = ({ target }) => {
      if (!needsFocus(target)) this.focusCanvas();
    };
    this.element.addEventListener("pointerdown", handlePointerDown, { capture: true });
    this.element.addEventListener("mousedown", (event) => {
      if (!needsFocus(event.target)) event.preventDefault();
    });

    // A control that is removed, hidden or disabled loses the focus, in some browsers without an event.
    let focusedControl;
    const isFocusLost = () =>
      focusedControl && (focusedControl.disabled || !focusedControl.checkVisibility({ visibilityProperty: true }));
    const handleBlur = ({ target }) =>
      queueMicrotask(() => {
        if (focusedControl === target && !isFocusLost()) focusedControl = undefined;
      });
    this.element.addEventListener("focusin", ({ target }) => (focusedControl = target));
    this.element.addEventListener("blur", handleBlur, { capture: true });
    new MutationObserver(() => {
      if (!isFocusLost()) return;
      if ([focusedControl, document.body].includes(document.activeElement)) this.focusCanvas();
      else focusedControl = undefined;
    }).observe(this.element, { subtree: true, childList: true, attributeFilter: ["hidden", "inert", "disabled"] });
  }

  #addDropListeners() {
    const setHighlight = (isDragOver) => this.element.classList.toggle("lc-drag-over", isDragOver);
    this.element.ondragover = (event) => {
      event.preventDefault();
      setHighlight(true);
    };
    this.element.ondragleave = () => setHighlight(false);
    this.element.ondrop = (event) => {
      setHighlight(false);
      this.handleDataTransfer(event, event.dataTransfer);
    };
  }

  /** Handles a drop or a paste. */
  handleDataTransfer(event, dataTransfer) {
    const copiedRegions = tryParseLayout(dataTransfer.getData(COPIED_REGIONS_TYPE))?.regions;
    if (!copiedRegions?.length) return handleDataTransfer(this, event, dataTransfer);
    event.preventDefault();
    event.stopPropagation();
    this.focusCanvas();
    this.appendCopies(copiedRegions);
  }

  /** Handles a "copy" or "cut" event if regions are selected. Returns whether it did. */
  copyRegions(event) {
    const { selectedRegions: regions } = this.store;
    if (!regions.length || isTextField(document.activeElement)) return false;
    event.preventDefault();
    event.stopPropagation();
    event.clipboardData.setData(COPIED_REGIONS_TYPE, serializeLayout({ regions }));
    event.clipboardData.setData("text/plain", serializeForExport({ regions }));
    if (event.type === "cut") this.store.deleteSelection();
    return true;
  }

  appendCopies(regions) {
    const count = this.store.regions.length + regions.length;
    if (count <= MAX_REGIONS) return this.store.appendCopies(regions);
    this.importDialog.closeDialog();
    this.importDialog.showError(new EditorError("too_many_copies", { count, limit: MAX_REGIONS }));
  }

  /** `action` is "undo" or "redo". */
  applyHistoryAction(action) {
    this.focusCanvas();
    if (action === "undo") this.store.undoEdit();
    else this.store.redoEdit();
  }

  cancelDrag() {
    this.pointerInput.cancelGesture();
  }

  startRename() {
    if (!this.store.selectedRegion) return;
    const { renameField } = this.canvasView;
    this.#phraseBeforeRename = this.store.selectedRegion.phrase;
    renameField.hidden = false;
    renameField.focus({ preventScroll: true });
    renameField.select();
  }

  cancelRename() {
    const changes = { phrase: this.#phraseBeforeRename };
    this.store.updateRegion(this.store.selectedIndex, changes, this.canvasView.renameField);
    this.focusCanvas();
  }

  /** Closes the overlay if it is open, and otherwise moves the keyboard focus to the graph. */
  exitEditor() {
    if (this.store.isEnlarged) this.closeOverlay();
    else this.#session.focusGraph();
  }

  /** The overlay is not a modal dialog, which would hide the notifications and block ComfyUI's Run shortcut. */
  openOverlay() {
    this.#overlay = createElement("div", { className: "lc-overlay" }, this.element);
    this.#overlay.onmousedown = (event) => {
      if (event.target === this.#overlay) event.preventDefault();
    };
    document.body.append(this.#overlay);
    this.store.setState({ isEnlarged: true });
    this.focusCanvas();
  }

  closeOverlay() {
    if (!this.store.isEnlarged) return;
    this.#overlay.remove();
    this.#overlay = undefined;
    this.canvasView.viewport.resetZoom();
    const { chosenTool } = this.store;
    this.store.setState({ isEnlarged: false, chosenTool: chosenTool === "pan" ? "move" : chosenTool });
    this.mountElement(this.#container);
    this.focusCanvas();
  }
}
