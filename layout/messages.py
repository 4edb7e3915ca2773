"""Errors, warnings and notices as data: a code, a template and the values of its fields.

    Message("strength_out_of_range", "`strength` is {strength}; expected 0 to {limit}.", strength=12, limit=10)

The code is a snake_case literal that names one condition. The template is a literal in `str.format` syntax, so a
user's text is only ever a field's value. A front end formats a message once, when it shows it:

- `{name!r}` is a user's value, quoted and truncated by `format_value`.
- `{@name}` is an import option that each front end names differently. By default it is the node's input, `name`.
- A field's value may be another `Message`, such as a cause or a remedy.
"""

from collections.abc import Callable, Iterable, Mapping
from copy import copy
from string import Formatter
from typing import Any, Self

MAX_VALUE_LENGTH = 60
MAX_LISTED_ITEMS = 20

type OptionLabels = Mapping[str, str]
"""A front end's name for each import option, by the name of the node's input."""


def format_value(value: object) -> str:
    """Return `repr(value)`, truncated to `MAX_VALUE_LENGTH` characters."""
    text = repr(value)
    return text if len(text) <= MAX_VALUE_LENGTH else text[: MAX_VALUE_LENGTH - 3] + "..."


def format_list(items: Iterable[str], format_item: Callable[[str], str] = format_value) -> str:
    """Return the first `MAX_LISTED_ITEMS` distinct items, quoted by default, and the count of the others."""
    distinct_items = list(dict.fromkeys(items))
    text = ", ".join(map(format_item, distinct_items[:MAX_LISTED_ITEMS]))
    omitted_count = len(distinct_items) - MAX_LISTED_ITEMS
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text


class Message:
    def __init__(self, code: str, template: str, /, **fields: Any) -> None:
        self.code, self.template, self.fields = code, template, fields
        self.locations: tuple[str, ...] = ()
        """Where in the input the condition occurred, outermost first, such as a file name and then "Line 3"."""

    def add_location(self, location: str) -> Self:
        """Return a copy with `location` as its outermost location."""
        message = copy(self)
        message.locations = (location, *self.locations)
        return message

    def format(self, option_labels: OptionLabels | None = None) -> str:
        parts = [f"{location}: " for location in self.locations]
        for literal, name, format_spec, conversion in Formatter().parse(self.template):
            parts.append(literal)
            if name is None:
                continue
            if name.startswith("@"):
                parts.append((option_labels or {}).get(name[1:], f"`{name[1:]}`"))
            elif isinstance(value := self.fields[name], Message):
                parts.append(value.format(option_labels))
            else:
                parts.append(format_value(value) if conversion == "r" else format(value, format_spec or ""))
        return "".join(parts)

    def __str__(self) -> str:
        return self.format()

    def __repr__(self) -> str:
        return f"Message({self.code!r}, {self.fields!r}, locations={self.locations!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Message) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.code, self.locations, repr(self.fields)))
