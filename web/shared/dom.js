/** Returns an element with `properties` and `children`. A string child becomes a text node and is never parsed. */
export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const assignedProperties = new WeakMap();

/** Assigns the `properties` that differ from the last call. Assigning an equal value can still cause a layout. */
export function updateProperties(element, properties) {
  if (!assignedProperties.has(element)) assignedProperties.set(element, {});
  const assigned = assignedProperties.get(element);
  for (const name in properties) {
    if (assigned[name] !== properties[name]) element[name] = assigned[name] = properties[name];
  }
}

export function createSvgElement(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

export function createButton(text, title, onclick) {
  return createElement("button", { type: "button", title, onclick }, text);
}

/** `name` is that of an icon in Material Design Icons, the complete icon font that ComfyUI loads. */
export function createIcon(name, properties = {}) {
  return createElement("i", { className: `mdi mdi-${name}`, ...properties });
}

export function loadStylesheet(url) {
  document.head.append(createElement("link", { rel: "stylesheet", href: url }));
}

/** Makes `children` the children of `parent`. Elements that are already at the right index are not moved. */
export function syncChildren(parent, children) {
  const childSet = new Set(children);
  for (const child of [...parent.children]) if (!childSet.has(child)) child.remove();
  let nextChild = parent.firstElementChild;
  for (const child of children) {
    if (child === nextChild) nextChild = child.nextElementSibling;
    else parent.insertBefore(child, nextChild);
  }
}

// At module scope, because a browser may garbage-collect a detached input while its dialog is open.
const fileInput = createElement("input", { type: "file" });

/** Opens the browser's file dialog, and calls `onSelect(...files)` unless the user cancels it. */
export function openFileDialog(onSelect, { multiple = false } = {}) {
  Object.assign(fileInput, { value: "", multiple });
  fileInput.onchange = () => {
    if (fileInput.files.length) onSelect(...fileInput.files);
  };
  fileInput.click();
}

/** Returns whether `file` is an image, a video or audio. ComfyUI handles a drop or a paste of those itself. */
export const isMediaFile = (file) => /^(image|video|audio)\//.test(file.type);
