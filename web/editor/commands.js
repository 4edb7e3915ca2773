// The editor's commands, which its buttons and shortcuts share.
//
// A command is `{ label, hint, icon, keys, execute, isVisible, isEnabled, isPressed }`. The predicates are optional.

import { createElement, openFileDialog } from "../shared/dom.js";
import { isErasable } from "./erasing.js";
import { serializeForExport } from "./layout_json.js";
import { TO_BACK, TO_FRONT, restackRegion } from "./z_order.js";

const DOWNLOAD_URL_LIFETIME_MS = 60000;
const ZOOM_STEP = 1.5;

function createToolCommands(store) {
  function createTool(tool, properties) {
    // A brush acts on the selection, so it starts without one.
    const getSelection = () => (tool === "scribble" || tool === "eraser" ? [] : store.selection);
    const execute = () => store.setState({ chosenTool: tool, selection: getSelection(), isAppendingStrokes: false });
    return { ...properties, execute, isPressed: () => store.tool === tool };
  }
  return {
    move: createTool("move", {
      label: "Move",
      hint: "Select, move and resize regions. Shift-click, or drag around them, to select several",
      icon: "cursor-default-outline",
      keys: ["V"],
    }),
    box: createTool("box", { label: "Box", hint: "Drag to draw a box", icon: "vector-square", keys: ["B"] }),
    scribble: createTool("scribble", {
      label: "Scribble",
      hint: "Draw a line or an outline. Shift adds to the selected scribble",
      icon: "draw",
      keys: ["S"],
    }),
    eraser: createTool("eraser", {
      label: "Eraser",
      hint: "Erase from scribbles and masks. Select one in the list to protect the others",
      icon: "eraser",
      keys: ["E"],
      isVisible: () => store.tool === "eraser" || store.committedRegions.some(isErasable),
    }),
    pan: createTool("pan", {
      label: "Pan",
      hint: "Or drag with Space or the middle button",
      icon: "hand-back-right-outline",
      keys: ["H"],
      isVisible: () => store.isEnlarged,
    }),
    snap: {
      label: "Snap",
      hint: "Snap to edges, centers and other regions. Hold Ctrl to suspend it",
      icon: "magnet",
      keys: ["M"],
      execute: () => store.setState({ isSnapping: !store.isSnapping }),
      isVisible: () => !store.hasBrush,
      isPressed: () => store.isSnapping,
    },
    appendStrokes: {
      label: "Add strokes",
      hint: "Add strokes to the selected scribble",
      icon: "pencil-plus-outline",
      keys: ["A"],
      execute: () => store.setState({ chosenTool: "scribble", isAppendingStrokes: !store.isAppendingStrokes }),
      isVisible: () => Boolean(store.selectedRegion?.strokes),
      isPressed: () => store.isAppendingStrokes,
    },
  };
}

function createEditCommands(editor) {
  const { store } = editor;
  const hasSelection = () => store.selection.length > 0;
  const createRestackCommand = (direction, properties) => ({
    ...properties,
    execute: () => store.commitChanges({ regions: restackRegion(store.regions, store.selectedIndex, direction) }),
    isVisible: () => store.selection.length === 1 && store.regions.length > 1,
  });
  return {
    toFront: createRestackCommand(TO_FRONT, { label: "To front", icon: "arrange-bring-forward", keys: ["]"] }),
    toBack: createRestackCommand(TO_BACK, { label: "To back", icon: "arrange-send-backward", keys: ["["] }),
    duplicate: {
      label: "Duplicate",
      icon: "content-copy",
      keys: ["Ctrl+D"],
      execute: () => editor.appendCopies(store.selectedRegions),
      isVisible: hasSelection,
    },
    delete: {
      label: "Delete",
      icon: "trash-can-outline",
      keys: ["Delete", "Backspace"],
      execute: () => store.deleteSelection(),
      isVisible: hasSelection,
    },
    selectAll: { keys: ["Ctrl+A"], execute: () => store.selectRegions([...store.regions.keys()]) },
    undo: {
      label: "Undo",
      icon: "undo",
      keys: ["Ctrl+Z"],
      execute: () => store.undoEdit(),
      isEnabled: () => store.canUndo,
    },
    redo: {
      label: "Redo",
      icon: "redo",
      keys: ["Ctrl+Shift+Z"],
      execute: () => store.redoEdit(),
      isEnabled: () => store.canRedo,
    },
  };
}

function downloadLayout(store) {
  const href = URL.createObjectURL(new Blob([serializeForExport(store)], { type: "application/json" }));
  createElement("a", { href, download: "layout.json" }).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_URL_LIFETIME_MS);
}

function createFileCommands({ store, importDialog }, session) {
  return {
    open: {
      label: "Open",
      hint: "Open an image, a layout file or both. You can also drop or paste them here",
      icon: "folder-open-outline",
      execute: () => openFileDialog((...files) => importDialog.importFiles(files), { multiple: true }),
    },
    save: {
      label: "Save",
      hint: "Download the layout as a JSON file",
      icon: "tray-arrow-down",
      execute: () => downloadLayout(store),
      isVisible: () => Boolean(store.regions.length || store.caption),
    },
    fetch: {
      label: "Fetch",
      hint: "Run only the upstream nodes, to load this editor's linked inputs",
      icon: "refresh",
      execute: () => session.fetchInputs(),
      isVisible: () => Boolean(store.inputs.canFetch),
    },
    takeSize: {
      label: "Take its size",
      icon: "image-size-select-large",
      execute: () => session.applyInputImageSize(),
      isVisible: () => Boolean(store.inputs.suggestedSize),
    },
  };
}

function createViewCommands(editor) {
  const { store, canvasView: { viewport } } = editor;
  const createEnlargedCommand = (label, icon, keys, execute) => ({
    label,
    icon,
    keys,
    execute,
    isVisible: () => store.isEnlarged,
  });
  return {
    zoomIn: createEnlargedCommand("Zoom in", "magnify-plus-outline", ["+", "="], () =>
      viewport.multiplyZoom(ZOOM_STEP),
    ),
    zoomOut: createEnlargedCommand("Zoom out", "magnify-minus-outline", ["-"], () =>
      viewport.multiplyZoom(1 / ZOOM_STEP),
    ),
    fit: createEnlargedCommand("Fit", "fit-to-screen-outline", ["0"], () => viewport.resetZoom()),
    close: createEnlargedCommand("Close", "arrow-collapse", ["F"], () => editor.closeOverlay()),
    enlarge: {
      label: "Enlarge",
      icon: "arrow-expand",
      keys: ["F"],
      execute: () => editor.openOverlay(),
      isVisible: () => !store.isEnlarged,
    },
  };
}

/** Returns the commands by name. */
export function createCommands(editor, session) {
  return {
    ...createToolCommands(editor.store),
    ...createEditCommands(editor),
    ...createFileCommands(editor, session),
    ...createViewCommands(editor),
  };
}

/** Returns the command of a key event, if there is one. Of two with the same key, it is the visible one. */
export function findCommand(commands, event) {
  // AltGr, which some keyboards need for the brackets, also sets `ctrlKey`.
  const hasControl = (event.ctrlKey || event.metaKey) && !event.altKey;
  const shortcut = `${hasControl ? "Ctrl+" : ""}${event.key.length === 1 ? event.key.toUpperCase() : event.key}`;
  const matches = Object.values(commands).filter(({ keys }) => keys?.includes(shortcut));
  return matches.find(({ isVisible }) => isVisible?.()) ?? matches[0];
}
