// Form fields that edit the layout. Each keystroke is committed at once, so a field never has unsaved text.

import { createElement } from "../shared/dom.js";
import { MAX_PHRASE_LENGTH } from "./limits.js";

/** For each focused field that has received input, its text before the first input. */
const initialTexts = new WeakMap();

/**
 * Returns whether the browser's native "undo" or "redo" would affect only `field`. The page has a single text history,
 * in which the entries from before the field was focused can belong to another node.
 */
export function canUseNativeHistory(action, field) {
  return initialTexts.has(field) && (action === "redo" || field.value !== initialTexts.get(field));
}

/** Returns a field with a `renderValue()` method, which displays `getText()`. Input calls `commitText(text, field)`. */
export function createField(store, { tag = "input", properties, getText, commitText }) {
  const field = createElement(tag, { spellcheck: false, ...properties });
  let committedText = "";
  let isCommitting = false;

  field.renderValue = () => {
    const text = String(getText());
    // Input is not reformatted, so that "0." or a trailing space can be typed.
    if (!isCommitting && text !== committedText) {
      field.value = text;
      initialTexts.delete(field);
    }
    committedText = text;
  };
  field.onbeforeinput = (event) => {
    const action = { historyUndo: "undo", historyRedo: "redo" }[event.inputType];
    if (action && !canUseNativeHistory(action, field)) event.preventDefault();
    else if (!initialTexts.has(field)) initialTexts.set(field, field.value);
  };
  field.oninput = () => {
    isCommitting = true;
    commitText(field.value, field);
    isCommitting = false;
  };
  field.addEventListener("blur", () => {
    if (field.value !== committedText) field.value = committedText;
    initialTexts.delete(field);
    store.endTypingStep();
  });
  return field;
}

/**
 * Returns a field for the region at `getIndex()`. `formatValue(region)` returns its text. `parseChanges(text)` returns
 * the changes to the region, or a falsy value while the text is incomplete.
 */
export function createRegionField(store, { tag, properties, getIndex, formatValue, parseChanges }) {
  function getText() {
    const region = store.regions[getIndex()];
    return region ? formatValue(region) : "";
  }
  function commitText(text, field) {
    const changes = parseChanges(text);
    if (changes) store.updateRegion(getIndex(), changes, field);
  }
  return createField(store, { tag, properties, getText, commitText });
}

export function createPhraseField(store, getIndex, properties) {
  return createRegionField(store, {
    properties: { placeholder: "Object name", maxLength: MAX_PHRASE_LENGTH, ...properties },
    getIndex,
    formatValue: ({ phrase }) => phrase,
    parseChanges: (text) => ({ phrase: text.trim() }),
  });
}
