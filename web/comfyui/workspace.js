// The frontend's workflow tabs and toasts.

import { app } from "../../../scripts/app.js";

/** The workflow object identifies a tab. A graph id does not: copies share it, and API-format workflows have none. */
export const getActiveWorkflow = () => app.extensionManager.workflow.activeWorkflow;

/** Records an undo step. ComfyUI does so on mouse-up and key events, which it misses for pen, touch and text input. */
export const captureGraphChange = () => getActiveWorkflow()?.changeTracker?.captureCanvasState();

export function showErrorToast(summary, detail) {
  app.extensionManager.toast.add({ severity: "error", summary, detail });
}
