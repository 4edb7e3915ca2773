// Subscribes to the frontend's queue, navigation and execution events, for the pack's other extensions.

import { app } from "../../../scripts/app.js";
import { scheduleNavigationListeners, trackNavigation } from "../comfyui/navigation_events.js";
import { trackNodeMessages } from "../comfyui/node_messages.js";
import { trackPrompts } from "../comfyui/prompt_tracking.js";

app.registerExtension({ name: "LayoutControl.Runs", setup: trackPrompts });

app.registerExtension({
  name: "LayoutControl.Navigation",
  setup: trackNavigation,
  afterConfigureGraph: scheduleNavigationListeners,
});

app.registerExtension({ name: "LayoutControl.Messages", setup: trackNodeMessages });
