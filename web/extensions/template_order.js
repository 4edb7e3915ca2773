// Lists the pack's templates in the order of their numbered file names.

import { app } from "../../../scripts/app.js";
import { sortPackTemplates } from "../comfyui/monkeypatches.js";

// The URL ends with "/extensions/PACK/extensions/template_order.js", where PACK is the pack's directory name.
const PACK_NAME = decodeURIComponent(new URL(import.meta.url).pathname.split("/").at(-3));

app.registerExtension({ name: "LayoutControl.TemplateOrder", init: () => sortPackTemplates(PACK_NAME) });
