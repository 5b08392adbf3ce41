"""A figure that is written whole, and whose text is legible in any script."""

import contextlib
import io
import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.figure import Figure

from cas_lstm_plugins.files import atomic_write

logger = logging.getLogger(__name__)

Label = Callable[[str], str]
_FONT = "DejaVu Sans"  # comes with matplotlib
_STYLE = {"text.parse_math": False, "text.usetex": False, "font.size": 9, "axes.titlesize": 10, "svg.hashsalt": "cas"}
_DPI = 110
_MOST_PIXELS = 30_000


def _fonts_for(characters: set[str]) -> tuple[list[str], set[str]]:
    """Families that have these characters between them, and the characters that no installed font has."""
    families: list[str] = []
    missing = set(characters)

    def paths() -> Iterator[str]:
        yield font_manager.findfont(_FONT)
        yield from sorted(
            font_manager.findSystemFonts(), key=lambda path: ("Sans" not in path, "Regular" not in path, path)
        )

    for path in paths():
        with contextlib.suppress(OSError, RuntimeError, NotImplementedError):  # a damaged font, or one of bitmaps
            font = font_manager.get_font(path)
            covered = {character for character in missing if font.get_char_index(ord(character))}
            if covered or not families:
                font_manager.fontManager.addfont(path)  # matplotlib's own list may be older than the font
                families.append(font.family_name)
                missing -= covered
        if not missing:
            break
    return families, missing


@contextlib.contextmanager
def canvas(path: Path, size: tuple[float, float], texts: Iterable[str]) -> Iterator[tuple[Figure, Label]]:
    """A figure of so many inches, and the function through which each of `texts` must pass to be drawn."""
    form = path.suffix.lower()[1:]
    characters = set("".join(texts))
    families, missing = _fonts_for({character for character in characters if character.isprintable()})
    if missing:
        sample = "".join(sorted(missing)[:5]) + " and others" * (len(missing) > 5)
        remedy = "Install one for that script, such as Noto Sans CJK for Chinese, Japanese and Korean."
        logger.warning("No installed font has %s, so code points stand in. %s", sample, remedy)

    def label(text: str) -> str:
        return "".join(char if char.isprintable() and char not in missing else f"U+{ord(char):04X}" for char in text)

    style: Any = {**_STYLE, "font.family": families}
    with matplotlib.rc_context(style):
        figure = Figure(size, layout="constrained")
        picture = io.BytesIO()
        yield figure, label
        undated = {"Date": None} if form == "svg" else None
        figure.savefig(picture, format=form, dpi=min(_DPI, _MOST_PIXELS / max(size)), metadata=undated)
    with atomic_write(path) as file:
        file.buffer.write(picture.getvalue())
