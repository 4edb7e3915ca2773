"""Parses JSON, and finds JSON-like values inside free text, such as a chat model's reply."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from ...errors import LayoutError, error_context, validate_count
from ...limits import MAX_NESTING
from .validation import validate_unique_keys

CHARACTERS_PER_CONTAINER = 16
"""A text of at most `limit` characters may have `limit` divided by this many JSON lists and objects."""
COMMENT = r"(?://|#)[^\n]*+|/\*(?s:.{0,1000}?)\*/"
# "[1]" and "[see above]" are prose. A value starts with brackets and a quote, or at the start of a line with brackets
# and an unquoted key, another bracket or the end of the text.
VALUE_START_PATTERN = re.compile(
    r"""[\[{](?:[\s\[{(]|(?://|(?<=\s)#)[^\n]{0,200}+\n|/\*[^*]{0,200}+\*/){0,200}+["'“‘]"""
    r"""|^[ \t]*+(?=(?:\[\s*+)?\{\s*+\w++\s*+:|\[\s*+[\[(]|[\[{][\s\[{]{0,200}+\Z)""",
    re.MULTILINE,
)
TOKEN_PATTERN = re.compile(
    rf"""(?P<comment>{COMMENT})|(?P<trailing_comma>,(?=(?:\s|{COMMENT})*+[\]}})]))"""
    r"""|(?P<string>"(?:[^"\\]|\\.)*+"|'(?:[^'\\\n]|\\.)*+')|(?P<typographic_string>“[^“”\n]*+”|‘[^‘’\n]*+’)"""
    r"""|(?P<key>\w++(?=\s*+:))|(?P<unclosed_string>"(?s:.*))|[\w.]++|(?s:.)"""
)
JSON_BY_TOKEN = {"(": "[", ")": "]", "True": "true", "False": "false", "None": "null", "\u00a0": " ", "\u2212": "-"}
EXCESSIVE_NESTING_PATTERN = re.compile(rf"(?:[\[{{(]\s*){{{MAX_NESTING + 1}}}")


class EmbeddedValue(NamedTuple):
    value: Any
    start: int
    end: int
    """With `start`, the value's character span in the text."""


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        validate_unique_keys(key for key, _ in pairs)
    return mapping


parse_json = json.JSONDecoder(object_pairs_hook=_build_object, strict=False).decode
"""Like `json.loads`, but a repeated key is a `LayoutError`, and a string may contain line breaks."""


def validate_json_size(text: str, limit: int) -> None:
    """Reject a text with over `limit` characters, or with too many lists and objects to parse quickly."""
    validate_count(len(text), limit, "characters")
    validate_count(text.count("[") + text.count("{"), limit // CHARACTERS_PER_CONTAINER, "JSON lists and objects")


def find_embedded_values(text: str) -> Iterator[EmbeddedValue]:
    """A truncated or malformed value is an error, because reading only its complete parts would drop regions."""
    if EXCESSIVE_NESTING_PATTERN.search(text):
        raise create_nesting_error()
    end, line_number = 0, 1
    while match := VALUE_START_PATTERN.search(text, end):
        line_number += text.count("\n", end, match.start())
        embedded = parse_literal(text, match.start(), line_number)
        yield embedded
        end = embedded.end
        line_number += text.count("\n", embedded.start, end)


def parse_literal(text: str, start: int = 0, line_number: int = 1) -> EmbeddedValue:
    """Parse the bracketed value at the index `start`, which is in the line `line_number`."""
    with error_context(f"Line {line_number}"):
        source, end = _convert_to_json(text, start)
    try:
        return EmbeddedValue(parse_json(source), start, end)
    except json.JSONDecodeError as error:
        with error_context(f"Line {line_number + error.lineno - 1}"):
            raise LayoutError(
                "invalid_embedded_json", "The text is not valid JSON ({cause}). Correct this line.", cause=error.msg
            ) from None


def create_nesting_error() -> LayoutError:
    return LayoutError(
        "nesting_too_deep",
        "The input is nested more than {limit} levels deep. Pass only the part that contains the layout.",
        limit=MAX_NESTING,
    )


def _convert_to_json(text: str, start: int) -> tuple[str, int]:
    """Return the bracketed value at `start` in JSON syntax, with its line breaks preserved, and its end index."""
    parts, depth = [], 0
    for token in TOKEN_PATTERN.finditer(text, start):
        part = _convert_token(token)
        parts.append(part)
        if part in ("[", "{"):
            depth += 1
            if depth > MAX_NESTING:
                raise create_nesting_error()
        elif part in ("]", "}"):
            depth -= 1
            if depth == 0:
                return "".join(parts), token.end()
    raise LayoutError(
        "unclosed_bracket",
        "The bracket {bracket!r} is never closed, so the text is truncated or lacks a bracket or a quote. If it is a "
        "language model's reply, raise the model's token limit.",
        bracket=text[start:].lstrip()[0],
    )


def _convert_token(token: re.Match[str]) -> str:
    """Translate a token of a Python literal, or of JSON with comments, trailing commas or typographic quotes."""
    text = token[0]
    match token.lastgroup:
        case "comment" | "trailing_comma":
            return " " + "\n" * text.count("\n")
        case "key":
            return f'"{text}"'
        case "typographic_string":
            return json.dumps(text[1:-1])
        case "string" if text[0] == "'":
            with warnings.catch_warnings(action="ignore"), suppress(SyntaxError, ValueError):
                return json.dumps(ast.literal_eval(text))
        case None if re.fullmatch(r"\.\d+|\d+\.|\d{100,}", text):
            return json.dumps(float(text))  # JSON has no ".5" or "5.", and `int` rejects very long digit strings.
    return JSON_BY_TOKEN.get(text, text)
