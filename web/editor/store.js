import { DEFAULT_BRUSH_WIDTH, getUnionBox, offsetBox, offsetCopies, translateRegions } from "./geometry.js";
import { applyRegionChanges, assignRegionId, serializeLayout } from "./layout_json.js";
import { MAX_REGIONS } from "./limits.js";
import { remapSelection } from "./selection.js";

const MAX_UNDO_STEPS = 200;
const NO_DRAG = { dragOffset: undefined, marquee: undefined, guides: [] };

/**
 * The state of one editor: its layout, selection, tool and undo history. Dispatches "update" after each change.
 *
 * The node's widget owns the serialized layout. Each edit is passed to `session.writeValue` at once, and the session
 * calls `loadValue` when the value changes in any other way.
 */
export class EditorStore extends EventTarget {
  regions = [];
  caption = "";
  documentFields = {};
  base;
  /** An `EditorError` while the value cannot be displayed. The value is then left unchanged. */
  error;
  /** The argument of `Editor.renderInputs`. */
  inputs = { canvasSize: [512, 512] };
  /** The indices of the selected regions. */
  selection = [];
  /** `[dx, dy]` of the selection during a move. The shapes are transformed only when the move ends. */
  dragOffset;
  /** The box of a selection drag. */
  marquee;
  /** `[x, y]` of the lines to which a drag has snapped. Each may be undefined. */
  guides = [];
  /** Undefined until the user chooses a tool or draws. */
  chosenTool;
  isSnapping = true;
  isEnlarged = false;
  brushWidth = DEFAULT_BRUSH_WIDTH;
  isAppendingStrokes = false;
  #session;
  #value;
  #committedRegions = [];
  #undoStack = [];
  #redoStack = [];
  /** The field whose input created the last undo step, while further input is merged into that step. */
  #typingField;

  constructor(session) {
    super();
    this.#session = session;
  }

  /** The text of the `layout` widget. */
  get value() {
    return this.#value;
  }

  /** The regions that `value` represents. `regions` differs from them only during a drag. */
  get committedRegions() {
    return this.#committedRegions;
  }

  /** The parsed layout that `value` represents. */
  get committedLayout() {
    const { caption, documentFields, base } = this;
    return { regions: this.#committedRegions, caption, documentFields, base };
  }

  get aspectRatio() {
    const [width, height] = this.inputs.canvasSize;
    return width / height;
  }

  /** -1 unless exactly one region is selected. */
  get selectedIndex() {
    return this.selection.length === 1 ? this.selection[0] : -1;
  }

  /** Undefined unless exactly one region is selected. */
  get selectedRegion() {
    return this.regions[this.selectedIndex];
  }

  get selectedRegions() {
    return this.selection.map((index) => this.regions[index]);
  }

  /** The displayed bounding box of the selection, if there is one. */
  get selectionBox() {
    if (!this.selection.length) return undefined;
    return offsetBox(getUnionBox(this.selectedRegions), this.dragOffset ?? [0, 0]);
  }

  get tool() {
    return this.chosenTool ?? (this.#committedRegions.length ? "move" : "box");
  }

  get hasBrush() {
    return this.tool === "scribble" || this.tool === "eraser";
  }

  get isFull() {
    return this.#committedRegions.length >= MAX_REGIONS;
  }

  get canUndo() {
    return this.#undoStack.length > 0;
  }

  get canRedo() {
    return this.#redoStack.length > 0;
  }

  /** Displays an external value. An external change, such as the graph's undo, is a step in this history too. */
  loadValue(value, { regions, caption = "", documentFields, base, error }) {
    if (this.#value !== undefined && value !== this.#value) {
      if (value === this.#undoStack.at(-1)) this.#moveHistoryStep(this.#undoStack, this.#redoStack);
      else if (value === this.#redoStack.at(-1)) this.#moveHistoryStep(this.#redoStack, this.#undoStack);
      else this.#pushUndoStep();
      this.#typingField = undefined;
    }
    this.#value = value;
    this.#committedRegions = regions;
    const selection = remapSelection(this.selection, this.regions, regions);
    this.setState({ regions, caption, documentFields, base, error, selection });
  }

  #moveHistoryStep(sourceStack, targetStack) {
    sourceStack.pop();
    targetStack.push(this.#value);
  }

  #pushUndoStep() {
    this.#undoStack = [...this.#undoStack.slice(1 - MAX_UNDO_STEPS), this.#value];
    this.#redoStack = [];
  }

  /** Assigns public fields and notifies the listeners, without writing the value. */
  setState(changes) {
    Object.assign(this, changes);
    this.selection = this.selection.filter((index) => index < this.regions.length);
    this.dispatchEvent(new Event("update"));
  }

  /** Calls `listener` now and after each update. */
  addUpdateListener(listener) {
    this.addEventListener("update", listener);
    listener();
  }

  selectRegions(indices) {
    this.setState({ selection: indices.toSorted((first, second) => first - second), isAppendingStrokes: false });
  }

  toggleSelection(index) {
    this.selectRegions([...new Set(this.selection).symmetricDifference(new Set([index]))]);
  }

  /** Displays `region` at `index`, which may be one past the end, until `commitChanges` or `discardPreview`. */
  previewRegion(index, region, guides = []) {
    const regions = this.#committedRegions.toSpliced(index, 1, region);
    this.setState({ regions, selection: [index], guides, chosenTool: this.tool });
  }

  discardPreview(selection = this.selection) {
    this.setState({ ...NO_DRAG, regions: this.#committedRegions, selection });
  }

  /** Applies `changes` and writes the value. Consecutive commits from one `typingField` are a single undo step. */
  commitChanges(changes = {}, typingField = undefined) {
    const previousValue = serializeLayout(this.committedLayout);
    Object.assign(this, NO_DRAG, changes);
    const value = serializeLayout(this);
    if (value === previousValue) return this.discardPreview();
    if (!typingField || typingField !== this.#typingField) this.#pushUndoStep();
    this.#typingField = typingField;
    // Typing that restores the field's initial text leaves no undo step.
    if (value === this.#undoStack.at(-1)) {
      this.#undoStack.pop();
      this.#typingField = undefined;
    }
    this.#value = value;
    this.#committedRegions = this.regions;
    this.#session.writeValue(value, { isTyping: Boolean(typingField) });
    this.setState({ error: undefined });
  }

  endTypingStep() {
    this.#typingField = undefined;
  }

  updateRegion(index, changes, typingField = undefined) {
    const region = this.regions[index];
    if (!region) return;
    this.commitChanges({ regions: this.regions.with(index, applyRegionChanges(region, changes)) }, typingField);
  }

  /** Returns `regions` with `replacements` in place of the selected ones. */
  replaceSelected(replacements) {
    const regions = [...this.regions];
    this.selection.forEach((index, rank) => (regions[index] = replacements[rank]));
    return regions;
  }

  translateSelection(offset) {
    this.commitChanges({ regions: this.replaceSelected(translateRegions(this.selectedRegions, offset)) });
  }

  /** Appends and selects copies of `regions`. The caller checks `MAX_REGIONS`. */
  appendCopies(regions) {
    const copies = offsetCopies(regions, this.regions).map((region) => assignRegionId({ ...region, id: undefined }));
    const selection = copies.map((_, rank) => this.regions.length + rank);
    this.commitChanges({ regions: [...this.regions, ...copies], selection });
  }

  deleteSelection() {
    this.commitChanges({ regions: this.regions.filter((_, index) => !this.selection.includes(index)), selection: [] });
  }

  undoEdit() {
    if (this.canUndo) this.#session.writeValue(this.#undoStack.at(-1));
  }

  redoEdit() {
    if (this.canRedo) this.#session.writeValue(this.#redoStack.at(-1));
  }
}
