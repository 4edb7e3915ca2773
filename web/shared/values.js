// Helpers for numbers and JSON values.

export const clamp = (value, min = 0, max = 1) => Math.min(Math.max(value, min), max);

/** Returns whether two values have the same JSON. Key order matters, and keys with undefined values do not. */
export const isJsonEqual = (first, second) => JSON.stringify(first) === JSON.stringify(second);

/** Returns, for example, "1 region" or "2 regions". */
export const formatCount = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
