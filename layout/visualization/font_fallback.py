"""Font selection for user text, so that no character is rendered as a missing-glyph box."""

import re
import unicodedata
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path

from PIL import ImageFont

Font = ImageFont.FreeTypeFont

BUNDLED_FONT_PATH = Path(__file__).parent / "fonts" / "unifont.woff2"
"""Low in resolution, but it covers nearly every script. A server often has no system fonts."""
GLYPH_TEST_SIZE = 16
NONCHARACTER = "\U0010ffff"
"""No font has a glyph for this code point."""
# Joiners, direction marks and variation selectors, for which some fonts render a box.
INVISIBLE_CHARACTER = re.compile("[\u00ad\u200b-\u200f\u202a-\u202e\u2060-\u206f\ufe00-\ufe0f\ufeff]")


def select_font(text: str, size: int) -> tuple[str, Font]:
    """Return the text to draw and the font with the fewest missing glyphs, at `size` pixels.

    A character that this font lacks is replaced by its name, as in "[fox face]".
    """
    text = unicodedata.normalize("NFC", INVISIBLE_CHARACTER.sub("", text))
    missing_by_font: dict[Font, set[str]] = {}
    for font in _iterate_fonts():
        missing_by_font[font] = {character for character in set(text) if not _has_glyph(font, character)}
        if not missing_by_font[font]:
            break
    best_font = min(missing_by_font, key=lambda font: len(missing_by_font[font]))
    missing = missing_by_font[best_font]
    text = "".join(_format_character_name(character) if character in missing else character for character in text)
    return text, _resize_font(best_font, size)


def _iterate_fonts() -> Iterator[Font]:
    """Yield Pillow's default font and then the bundled one. Loading is lazy: ASCII text needs only the first."""
    return filter(None, map(_load_font, (None, BUNDLED_FONT_PATH)))


@cache
def _load_font(path: Path | None) -> Font | None:
    """Return the font at `path`, or the default font for None. Return None if Pillow cannot load it as FreeType."""
    try:
        font = ImageFont.truetype(path, GLYPH_TEST_SIZE) if path else ImageFont.load_default(GLYPH_TEST_SIZE)
    except OSError:
        return None
    return font if isinstance(font, Font) else None


@lru_cache(maxsize=16)
def _resize_font(font: Font, size: int) -> Font:
    return font.font_variant(size=size)


@lru_cache(maxsize=4096)
def _render_glyph(font: Font, character: str) -> bytes:
    return bytes(font.getmask(character))


def _has_glyph(font: Font, character: str) -> bool:
    """Pillow cannot list a font's characters, but it renders every missing character as the same glyph."""
    if character in " \n":
        return True
    if unicodedata.category(character).startswith("C"):
        return False
    return _render_glyph(font, character) != _render_glyph(font, NONCHARACTER)


def _format_character_name(character: str) -> str:
    name = unicodedata.name(character, "").lower() or f"U+{ord(character):04X}"
    return f"[{name}]"
