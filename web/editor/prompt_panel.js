// The selected region's prompt and lettering, and the layout's caption.

import { createElement, updateProperties } from "../shared/dom.js";
import { UNNAMED_PHRASE, listUnusedKeys } from "./layout_json.js";
import { MAX_CAPTION_LENGTH, MAX_LETTERING_LENGTH, MAX_REGION_PROMPT_LENGTH } from "./limits.js";
import { createField, createRegionField } from "./form_fields.js";

export const CAPTION_HINT = "Layout Text Encode uses the caption if its own text is empty.";

/** Returns a field for the selected region's `key`. Blank text removes the key. */
function createSelectionField(store, key, properties) {
  const field = createRegionField(store, {
    tag: "textarea",
    properties,
    getIndex: () => store.selectedIndex,
    formatValue: (region) => region[key] ?? "",
    parseChanges: (text) => ({ [key]: text.trim() ? text : undefined }),
  });
  store.addUpdateListener(() => {
    field.renderValue();
    updateProperties(field, { hidden: !store.selectedRegion });
  });
  return field;
}

function createCaptionRow(store) {
  const field = createField(store, {
    tag: "textarea",
    properties: { ariaLabel: "Layout's caption", placeholder: CAPTION_HINT, maxLength: MAX_CAPTION_LENGTH },
    getText: () => store.caption,
    commitText: (text) => store.commitChanges({ caption: text.trim() ? text : "" }, field),
  });
  store.addUpdateListener(() => {
    field.renderValue();
    field.disabled = Boolean(store.error);
  });
  return createElement("label", { className: "lc-caption", title: CAPTION_HINT }, "Caption", field);
}

export function createPromptPanel(store) {
  const promptField = createSelectionField(store, "prompt", {
    ariaLabel: "Region's prompt",
    maxLength: MAX_REGION_PROMPT_LENGTH,
  });
  const letteringField = createSelectionField(store, "text", {
    ariaLabel: "Region's lettering",
    placeholder: "Lettering (optional)",
    title: "Lettering that the selected region must show, such as the words on a sign",
    maxLength: MAX_LETTERING_LENGTH,
  });
  const unusedKeysLabel = createElement("p", { className: "lc-unused-keys" });
  store.addUpdateListener(() => {
    const { selectedRegion, selectedIndex, documentFields } = store;
    const phrase = selectedRegion?.phrase || UNNAMED_PHRASE;
    const placeholder = `Regional prompt for region ${selectedIndex + 1}, "${phrase}" (optional)`;
    updateProperties(promptField, { placeholder });
    const unusedKeys = listUnusedKeys([documentFields, selectedRegion, ...(selectedRegion?.strokes ?? [])]);
    const title = `Unused keys (preserved): ${unusedKeys.join(", ")}`;
    updateProperties(unusedKeysLabel, { hidden: !unusedKeys.length, title, textContent: title });
  });
  const children = [promptField, letteringField, createCaptionRow(store), unusedKeysLabel];
  return createElement("div", { className: "lc-prompt" }, ...children);
}
