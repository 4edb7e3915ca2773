// Finds the input names that the pack's messages mark with backticks.

/** Matches a quoted value, in which backticks are user input, or a code span, whose content is captured. */
const QUOTED_VALUE_OR_CODE = /(?<!\w)(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")(?!\w)|`([^`\n]+)`/g;

/** Splits `message` into text and the results of `formatCode(content)` for its code spans. */
export function formatCodeSpans(message, formatCode) {
  const parts = [];
  let offset = 0;
  for (const { 0: match, 1: content, index } of message.matchAll(QUOTED_VALUE_OR_CODE)) {
    if (content === undefined) continue;
    parts.push(message.slice(offset, index), formatCode(content));
    offset = index + match.length;
  }
  return [...parts, message.slice(offset)];
}
