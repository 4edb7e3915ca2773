import js from "@eslint/js";
import globals from "globals";

const HTML_PROPERTIES = ["innerHTML", "outerHTML", "insertAdjacentHTML"];

/** The directories of web/ in import order: each imports only from itself and from those after it. */
const LAYERS = ["extensions", "comfyui", "editor", "shared"];

function restrictImports(layer, index) {
  // ComfyUI serves its own modules from scripts/. Only extensions/ and comfyui/ may use them.
  const forbidden = [...LAYERS.slice(0, index), ...(index > LAYERS.indexOf("comfyui") ? ["scripts"] : [])];
  const patterns = forbidden.map((directory) => ({
    regex: `(^|/)${directory}/`,
    message: `web/${layer}/ must not import from ${directory}/. The import order is ${LAYERS.join(" -> ")}.`,
  }));
  return { files: [`web/${layer}/**/*.js`], rules: { "no-restricted-imports": ["error", { patterns }] } };
}

export default [
  js.configs.recommended,
  {
    languageOptions: { globals: globals.browser },
    rules: {
      eqeqeq: "error",
      "prefer-const": "error",
      "no-restricted-properties": [
        "error",
        ...HTML_PROPERTIES.map((property) => ({
          property,
          message: "Phrases and messages contain user input. Use textContent or createElement, which parse no HTML.",
        })),
      ],
    },
  },
  ...LAYERS.map(restrictImports),
];
