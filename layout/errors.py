"""The exceptions that users are meant to read. Each holds a `Message`; messages.py describes codes and templates.

The browser recognizes the pack's errors by this module's name, so every subclass of `LayoutError` is defined here.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from .messages import Message, format_value


class LayoutError(ValueError):
    """Takes the arguments of `Message`. The template names the parameter, its value and the remedy."""

    def __init__(self, code: str, template: str, /, **fields: Any) -> None:
        super().__init__(code, template)
        self.message = Message(code, template, **fields)

    @classmethod
    def from_message(cls, message: Message) -> Self:
        error = cls(message.code, message.template)
        error.message = message
        return error

    @property
    def code(self) -> str:
        return self.message.code

    @property
    def fields(self) -> dict[str, Any]:
        return self.message.fields

    def __str__(self) -> str:
        return self.message.format()


class UnknownFormatError(LayoutError):
    """The text is in no known layout format, as opposed to being an invalid file of a known one."""


class AmbiguousInputError(LayoutError):
    """The text can be read once the user sets an option. `needs` is "canvas", "order", "units", "names" or "index"."""


@contextmanager
def error_context(location: str) -> Iterator[None]:
    """Add `location`, such as a line or a region, to any `LayoutError` that the block raises."""
    try:
        yield
    except LayoutError as error:
        error.message = error.message.add_location(location)
        raise


def format_region_label(index: int, phrase: object) -> str:
    """Return a location such as "Region 2 ('a dog')". `index` is zero-based."""
    return f"Region {index + 1}" + (f" ({format_value(phrase)})" if phrase else "")


def validate_count(count: int, limit: int, unit: str) -> None:
    """`unit` is the plural name of what is counted."""
    if count > limit:
        raise LayoutError(
            "limit_exceeded",
            "The input has {count:,} {unit}, and the limit is {limit:,}. Use fewer.",
            count=count,
            unit=unit,
            limit=limit,
        )
