// Parses and serializes layout JSON. Keys that the editor does not display are preserved.
//
// A parsed layout is `{ regions, caption, documentFields, base }`. `documentFields` has the other top-level keys, and
// `base` is the `{ regions, caption }` of the `start_from` input at the last edit, if that was linked.

import { EditorError } from "../shared/errors.js";
import { isJsonEqual } from "../shared/values.js";
import { DEFAULT_BRUSH_WIDTH, getBoundingBox, transformRegion } from "./geometry.js";
import { MAX_REGIONS, MAX_STRENGTH } from "./limits.js";

export const FORMAT_VERSION = 3;
/** The phrase of a region that has none yet. layout/editor/state.py has the same value. */
export const UNNAMED_PHRASE = "unnamed";

/** Stands for a missing "version". Such a document is read like version 1, but with the keys of the later versions. */
const UNVERSIONED = 0;
const VERSION_1_CAPTION_KEYS = ["prompt", "description", "text"];
const DOCUMENT_KEYS = ["version", "caption", "regions", "width", "height"];
const REGION_KEYS = ["phrase", "box", "strokes", "mask", "strength", "prompt", "depth", "text", "id"];
const STROKE_KEYS = ["points", "width"];
/** The keys of `base.regions` and `base.caption` in the document's `extra`. */
const BASE_REGIONS_KEY = "start_from";
const BASE_CAPTION_KEY = "start_from_caption";
/** The key, in the `extra` of a disabled region, of its strength before it was disabled. */
const SAVED_STRENGTH_KEY = "strength_when_on";
/** A coordinate of at least this value is in pixels. */
const MIN_PIXEL_COORDINATE = 2;
// The two forms of id that the editor assigns. layout/editor/region_matching.py recognizes both.
const RANDOM_ID_PREFIX = "lc-";
const FORMER_PHRASE_PREFIX = "was:";
const MAX_FORMER_PHRASE_LENGTH = 190;

const isPlainObject = (value) => value?.constructor === Object;

/** Returns a copy of `extra` with `fields` added. An `extra` that is not an object moves to the key "value". */
function addExtraFields(extra = {}, fields) {
  return { ...(isPlainObject(extra) ? extra : { value: extra }), ...fields };
}

/** `version` is 1 or `UNVERSIONED`. */
function isUpgradable(key, value, version) {
  if (key === "prompt" || key === "caption") return typeof value === "string";
  if (key === "depth") return Number.isFinite(value);
  if (key !== "text" && key !== "id") return true;
  return version === UNVERSIONED && (typeof value === "string" || Number.isInteger(value));
}

/** Returns the caption that the server reads from the custom keys of a version 1 document, if there is one. */
function findVersion1Caption({ extra = {} }) {
  return VERSION_1_CAPTION_KEYS.map((key) => extra[key]).find((value) => value && typeof value === "string");
}

/**
 * Returns `object` with `knownKeys` in lowercase. Later versions reject the unknown keys that version 1 ignores, so
 * those of a version 1 object move into `extra`. The server's parser discards them, so it cannot do this upgrade.
 */
function upgradeKeys(object, knownKeys, version) {
  const isStrict = version > 1;
  const entries = [];
  const extraEntries = [];
  for (const [rawKey, value] of Object.entries(object)) {
    const key = rawKey.trim().toLowerCase();
    if (knownKeys.includes(key) && (isStrict || isUpgradable(key, value, version))) entries.push([key, value]);
    else if (isStrict) entries.push([rawKey, value]);
    else extraEntries.push([rawKey, value]);
  }
  if (extraEntries.length) entries.push(["extra", Object.fromEntries(extraEntries)]);
  return Object.fromEntries(entries);
}

/** Returns `region` in fractions of the canvas, with a string phrase and a width for each stroke. */
function normalizeRegion(region, index, [width, height]) {
  if (region.box?.length > 4 || !getBoundingBox(region).every(Number.isFinite)) {
    throw new EditorError("invalid_shape", { index });
  }
  const isNormalized = (width === 1 && height === 1) || region.mask;
  const scaled = isNormalized ? region : transformRegion(region, ([x, y]) => [x / width, y / height]);
  const bounds = getBoundingBox(scaled);
  if (bounds.some((value) => value >= MIN_PIXEL_COORDINATE)) {
    throw new EditorError("missing_canvas_size", { index, bounds });
  }
  const normalizeStroke = (stroke) => ({ ...stroke, width: stroke.width ? stroke.width / width : DEFAULT_BRUSH_WIDTH });
  const strokes = scaled.strokes?.map(normalizeStroke);
  const phrase = region.phrase === UNNAMED_PHRASE ? "" : String(region.phrase ?? "");
  return { ...scaled, phrase, ...(strokes && { strokes }) };
}

/** Returns the parsed layout of a decoded JSON document. Throws if only the server's parsers can read all of it. */
export function parseLayoutDocument(layoutDocument) {
  const statedVersion = upgradeKeys(layoutDocument, DOCUMENT_KEYS, FORMAT_VERSION).version;
  const version = Number(statedVersion ?? UNVERSIONED);
  if (statedVersion !== undefined && !(Number.isInteger(version) && version >= 1 && version <= FORMAT_VERSION)) {
    throw new EditorError("unsupported_version", { version, maxVersion: FORMAT_VERSION });
  }
  const upgradedDocument = upgradeKeys(layoutDocument, DOCUMENT_KEYS, version);
  const { width = 1, height = 1, regions: entries, ...otherFields } = upgradedDocument;
  const { caption: rawCaption, ...documentFields } = otherFields;
  const caption = rawCaption || (version <= 1 && findVersion1Caption(documentFields)) || "";
  delete documentFields.version;
  if (entries.length > MAX_REGIONS) {
    throw new EditorError("too_many_regions", { count: entries.length, limit: MAX_REGIONS });
  }
  const regions = entries.map((entry, index) => {
    const region = upgradeKeys(entry, REGION_KEYS, version);
    region.strokes &&= region.strokes.map((stroke) => upgradeKeys(stroke, STROKE_KEYS, version));
    return normalizeRegion(region, index, [width, height]);
  });
  if (!Array.isArray(documentFields.extra?.[BASE_REGIONS_KEY])) return { regions, caption, documentFields };
  const { [BASE_REGIONS_KEY]: baseRegions, [BASE_CAPTION_KEY]: baseCaption, ...extra } = documentFields.extra;
  documentFields.extra = Object.keys(extra).length ? extra : undefined;
  return { regions, caption, documentFields, base: { regions: baseRegions, caption: baseCaption ?? "" } };
}

/** Returns the parsed layout, or undefined if `text` needs the server's parsers. Blank text is an empty layout. */
export function tryParseLayout(text) {
  try {
    return parseLayoutDocument(text.trim() ? JSON.parse(text.trim()) : { regions: [] });
  } catch {
    return undefined;
  }
}

export function serializeLayout({ regions, caption, documentFields = {}, base }) {
  const layoutDocument = { version: FORMAT_VERSION, caption: caption || undefined, regions, ...documentFields };
  if (base) {
    const baseFields = { [BASE_REGIONS_KEY]: base.regions, [BASE_CAPTION_KEY]: base.caption || undefined };
    layoutDocument.extra = addExtraFields(documentFields.extra, baseFields);
  }
  return JSON.stringify(layoutDocument);
}

/** Returns whether two layouts have equal regions and captions. `second` may be undefined. */
export function isSameLayout(first, second) {
  return first.caption === second?.caption && isJsonEqual(first.regions, second.regions);
}

/** Returns the regions and captions of both layouts. A region of `second` loses an id that `first` has too. */
export function combineLayouts(first, second) {
  const usedIds = new Set(first.regions.map(({ id }) => String(id)));
  const removeUsedId = (region) => (usedIds.has(String(region.id)) ? { ...region, id: undefined } : region);
  const captions = new Set([first.caption, second.caption].filter(Boolean));
  return { regions: [...first.regions, ...second.regions.map(removeUsedId)], caption: [...captions].join(", ") };
}

/** Returns `region` if it has an id, and otherwise a copy with a random one. */
export function assignRegionId(region) {
  if (region.id) return region;
  // `crypto.randomUUID` is absent on plain HTTP.
  const [number] = crypto.getRandomValues(new Uint32Array(1));
  return { ...region, id: RANDOM_ID_PREFIX + number.toString(16).padStart(8, "0") };
}

function createFormerPhraseId(phrase) {
  const normalizedPhrase = phrase.trim().replaceAll(/\s+/g, " ") || UNNAMED_PHRASE;
  return FORMER_PHRASE_PREFIX + [...normalizedPhrase].slice(0, MAX_FORMER_PHRASE_LENGTH).join("");
}

/**
 * Returns `region` with `changes`. A downstream editor may have stored the region without an id, and then knows it only
 * by its phrase. So a rename records that phrase as the id, which is removed if the phrase is restored.
 */
export function applyRegionChanges(region, changes) {
  const changedRegion = { ...region, ...changes };
  if (changedRegion.phrase === region.phrase) return changedRegion;
  const id = (region.id ?? "") === "" ? createFormerPhraseId(region.phrase) : region.id;
  return { ...changedRegion, id: id === createFormerPhraseId(changedRegion.phrase) ? undefined : id };
}

export const isRegionDisabled = (region) => Number(region.strength ?? 1) === 0;

/** Returns JSON that Layout Import accepts: without `base`, and with a phrase for each disabled region. */
export function serializeForExport({ regions, caption, documentFields }) {
  const needsPhrase = (region) => !region.phrase.trim() && isRegionDisabled(region);
  const namedRegions = regions.map((region) => (needsPhrase(region) ? { ...region, phrase: UNNAMED_PHRASE } : region));
  return serializeLayout({ regions: namedRegions, caption, documentFields });
}

/** Returns the changes that set a region's `strength` and remove its saved strength. */
export function getStrengthChanges({ extra }, strength) {
  if (extra?.[SAVED_STRENGTH_KEY] === undefined) return { strength };
  const otherEntries = Object.entries(extra).filter(([key]) => key !== SAVED_STRENGTH_KEY);
  return { strength, extra: otherEntries.length ? Object.fromEntries(otherEntries) : undefined };
}

/** Returns the changes that restore a region's saved strength, or else the default. */
export function getEnableChanges(region) {
  const savedStrength = Number(region.extra?.[SAVED_STRENGTH_KEY]);
  return getStrengthChanges(region, savedStrength > 0 ? Math.min(savedStrength, MAX_STRENGTH) : undefined);
}

/** Returns the changes that set a region's strength to 0, and save the current one unless it is the default. */
export function getDisableChanges(region) {
  const { strength = 1, extra } = region;
  if (strength === 1) return getStrengthChanges(region, 0);
  return { strength: 0, extra: addExtraFields(extra, { [SAVED_STRENGTH_KEY]: strength }) };
}

/** Returns the unique user-defined keys in the `extra` of `objects`. */
export function listUnusedKeys(objects) {
  const keys = objects.flatMap((object) => (isPlainObject(object?.extra) ? Object.keys(object.extra) : []));
  return [...new Set(keys)].filter((key) => key !== SAVED_STRENGTH_KEY);
}
