// Routes each key press to a text field, to the editor or to ComfyUI.
// This file imports nothing from ComfyUI, but it encodes these default shortcuts of it: Ctrl+Enter (run), Ctrl+S
// (save), Ctrl+Up and Ctrl+Down (prompt weight), and Ctrl+Z and Ctrl+Y (graph history).

import { findCommand } from "./commands.js";
import { canUseNativeHistory } from "./form_fields.js";

const ARROW_DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
/** In fractions of the canvas. */
const ARROW_STEP = 0.005;
const SHIFT_ARROW_STEP = 0.05;

export const isTextField = (target) => target.matches("textarea, input:is(:not([type]), [type=number])");

const isInImportDialog = (editor, target) => editor.importDialog.element.contains(target);
const isClassNamesField = (editor, target) => target.matches("textarea") && isInImportDialog(editor, target);
const hasCommandModifier = (event) => event.ctrlKey || event.metaKey;

function ignoreKey() {}

/** Returns "undo", "redo" or undefined. */
function getHistoryAction(event) {
  if (!hasCommandModifier(event)) return undefined;
  return { z: event.shiftKey ? "redo" : "undo", y: "redo" }[event.key.toLowerCase()];
}

/** Returns the function that replaces the browser's default action for a key in a text field, if there is one. */
function getTextFieldHandler(editor, event) {
  const { key, target } = event;
  const { importDialog, canvasView } = editor;
  const historyAction = getHistoryAction(event);
  if (historyAction) {
    if (canUseNativeHistory(historyAction, target)) return undefined;
    return isInImportDialog(editor, target) ? ignoreKey : () => editor.applyHistoryAction(historyAction);
  }
  if (hasCommandModifier(event) && key === "Enter" && isClassNamesField(editor, target)) {
    return () => importDialog.element.requestSubmit();
  }
  if (isInImportDialog(editor, target)) return key === "Escape" ? () => importDialog.closeDialog() : undefined;
  if (key === "Escape" && target === canvasView.renameField) return () => editor.cancelRename();
  const leavesField = key === "Escape" || (key === "Enter" && target.matches("input"));
  return leavesField ? () => editor.focusCanvas() : undefined;
}

function handleEscape(editor) {
  if (!editor.importDialog.element.hidden) editor.importDialog.closeDialog();
  else if (editor.store.selection.length) editor.store.selectRegions([]);
  else editor.exitEditor();
}

/** Returns the function that handles a key outside the text fields, if there is one. */
function getCanvasHandler(editor, event) {
  const { key, shiftKey, target } = event;
  const { store } = editor;
  const historyAction = getHistoryAction(event);
  if (historyAction) return () => editor.applyHistoryAction(historyAction);
  if (key === "Escape") return () => handleEscape(editor);
  const isCommand = hasCommandModifier(event);
  // A menu selects the option that starts with a typed letter.
  if (target.matches("select") && key.length === 1 && !isCommand) return undefined;
  const command = findCommand(editor.commands, event);
  if (command) return command.isVisible?.() === false ? ignoreKey : command.execute;
  // Buttons, menus and sliders have default actions for Enter, Space and the arrow keys.
  if (isCommand || target.matches("button, select, [type=range]") || isInImportDialog(editor, target)) return undefined;
  if (key === "Enter") return () => editor.startRename();
  if (key === " " && store.isEnlarged) return () => editor.pointerInput.setPanKey(true);
  if (!(key in ARROW_DIRECTIONS)) return undefined;
  const step = shiftKey ? SHIFT_ARROW_STEP : ARROW_STEP;
  return () => store.translateSelection(ARROW_DIRECTIONS[key].map((direction) => direction * step));
}

function getKeyHandler(editor, event) {
  if (editor.isDragging) return event.key === "Escape" ? () => editor.cancelDrag() : ignoreKey;
  return isTextField(event.target) ? getTextFieldHandler(editor, event) : getCanvasHandler(editor, event);
}

export function handleKeyDown(editor, event) {
  const { key, target } = event;
  const isCommand = hasCommandModifier(event);
  if (event.isComposing) return event.stopPropagation();
  // ComfyUI's listener runs before the editor's, and applies Ctrl+Z to the graph too unless an input has the focus.
  if ((key === "Control" || key === "Meta") && !target.matches("input, textarea")) editor.focusCanvas();
  // ComfyUI asks for the workflow's name in a dialog, which the overlay could cover.
  if (isCommand && key === "s") return editor.closeOverlay();
  const isRunKey = key === "Enter" && !isClassNamesField(editor, target);
  const isPromptWeightKey = target.matches("textarea") && (key === "ArrowUp" || key === "ArrowDown");
  if (isCommand && (isRunKey || isPromptWeightKey)) return;

  const handler = getKeyHandler(editor, event);
  if (handler) {
    event.preventDefault();
    handler();
  }
  if (handler || !isCommand || isTextField(target) || editor.store.isEnlarged) event.stopPropagation();
}
