"""Drawing with matplotlib: the curves of `casctl plot` and the views of `casctl inspect`."""

import contextlib
import io
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from cas_lstm_plugins.files import atomic_write

logger = logging.getLogger(__name__)

# A figure that is written whole, and whose text is legible in any script.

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


def draw_curves(plot: Mapping[str, Any], path: Path, log: bool) -> None:
    """`plot` comes from `learning_curves` or `length_curves` in `experiments.curves`."""
    with canvas(path, (7.5, 4.5), (curve["name"] for curve in plot["curves"])) as (figure, label):
        axes = figure.subplots()
        lines = []
        for n, curve in enumerate(plot["curves"]):
            style: dict[str, Any] = {"color": f"C{n % 10}", "linestyle": ("-", "--", ":")[n // 10 % 3]}
            lines += axes.plot(curve["x"], curve["mean"], marker="." if len(curve["x"]) < 30 else None, **style)
            axes.fill_between(curve["x"], curve["least"], curve["most"], color=style["color"], alpha=0.2, linewidth=0)
        counts = [len(curve["runs"]) for curve in plot["curves"]]
        names = [
            f"{label(curve['name'])} ({n} run{'s' * (n > 1)})" for curve, n in zip(plot["curves"], counts, strict=True)
        ]
        axes.legend(lines, names, frameon=False)
        axes.set(xlabel=plot["x"], ylabel=plot["y"], yscale="log" if log else "linear")
        if log:  # the usual labels are TeX, which is turned off
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 0.5)))
        if max(counts) > 1:
            axes.set_title("Mean over seeds; the band runs from the least to the most", loc="left")
        axes.grid(alpha=0.3)


# The views, one under the other. A token's column has one width, however many there are.

View = Mapping[str, Any]
_Span = tuple[float | None, float | None]  # of a colour scale; None follows the values
_CELL = 0.2  # inches, as is the next
_LETTER = 0.085
_LONGEST_LABEL = 20
_MOST_LABELS = 5  # of a classifier
_TALL = 30  # tokens, above which the foot of a picture is too far from its top to label both
_HISTOGRAMS = {
    "gate": "vertical gate g",
    "range": "max g - min g at a step",
    "distance": "|g - output gate of the layer below|",
}


def _title(view: View, text: str) -> str:
    return f"{text} ({view['part']})" if view["part"] else text


def _short(tokens: Sequence[str], label: Label) -> list[str]:
    texts = map(label, tokens)
    return [text if len(text) <= _LONGEST_LABEL else f"{text[: _LONGEST_LABEL - 1]}\u2026" for text in texts]


def _tokens_along(axes: Any, tokens: Sequence[str]) -> None:
    upright = max(map(len, tokens[1:] or tokens)) <= 2
    axes.set_xticks(range(len(tokens)), tokens, rotation=0 if upright else 90)
    axes.get_xticklabels()[0].set_rotation(90 if len(tokens[0]) > 2 or not upright else 0)


def _heat(
    axes: Any, values: Any, rows: Sequence[str], title: str, colours: str = "Blues", span: _Span = (0, 1)
) -> None:
    image = axes.imshow(values, cmap=colours, vmin=span[0], vmax=span[1], aspect="auto", interpolation="nearest")
    axes.set_yticks(range(len(rows)), rows)
    axes.set_title(title, loc="left")
    width = 0.12 / axes.figure.bbox.width * axes.figure.dpi  # as an inset, so that rows of axes stay in line
    axes.figure.colorbar(image, cax=axes.inset_axes([1 + width, 0, width, 1]))


def _spans(run: Sequence[Mapping[str, Any]]) -> list[tuple[int, int | None, int]]:
    """Each pushed element's step, the step that pops it if one does, and its depth."""
    spans: list[tuple[int, int | None, int]] = []
    stack = []
    for step, move in enumerate(run):
        if move["action"] == "push":
            stack.append(step)
        elif move["action"] == "pop":
            spans.append((stack.pop(), step, len(stack) + 1))
    return spans + [(step, None, depth) for depth, step in enumerate(stack, 1)]


def _depth(view: View) -> int:
    return max((depth for _, _, depth in _spans(view["best_run"])), default=1)


def _brackets(axes: Any, view: View) -> None:
    end = len(view["tokens"]) - 0.5
    for start, stop, depth in _spans(view["best_run"]):
        if stop is None:
            axes.plot([start, start, end], [depth + 0.6, depth, depth], color="0.6", linewidth=1, linestyle="--")
        else:
            axes.plot([start, start, stop, stop], [depth + 0.6, depth, depth, depth + 0.6], color="C0", linewidth=1.4)
    axes.set(ylim=(_depth(view) + 1, 0.3), yticks=[])
    axes.set_title("Best run: a bracket from each push to its pop; dashed if there is none", loc="left")


def _stack_heights(view: View) -> list[float]:
    return [len(view["tokens"]) + 1, 3, *([max(2, 0.7 * _depth(view) + 1)] if "best_run" in view else [])]


def _draw_stack(figure: Any, view: View, label: Label) -> None:
    tokens = _short(view["tokens"], label)
    heights = _stack_heights(view)
    panels = figure.subplots(len(heights), height_ratios=heights, sharex=True)
    top, actions = panels[:2]
    by_step = list(zip(*view["top"], strict=True))
    _heat(top, by_step, ["(bottom)", *tokens], _title(view, "Which token is on top of the stack after each step"))
    _heat(actions, list(view["actions"].values()), list(view["actions"]), "Expected action")
    if "best_run" in view:
        _brackets(panels[2], view)
    _tokens_along(panels[-1], tokens)
    if len(tokens) > _TALL:
        top.tick_params(labelbottom=True)
        _tokens_along(top, tokens)


def _draw_by_token(figure: Any, view: View, label: Label) -> None:
    mean, deviation = figure.subplots(2, sharex=True)
    if view["view"] == "gates":
        # Whole tenths, so that a gate that hardly moves does not look as if it did.
        span = math.floor(10 * min(map(min, view["mean"]))) / 10, math.floor(10 * max(map(max, view["mean"])) + 1) / 10
        title = _title(view, "Vertical gate, on the cell below: mean over units")
        _heat(mean, view["mean"], view["rows"], title, "viridis", span)
    else:
        _heat(mean, view["mean"], view["rows"], _title(view, "Each round's factor: mean over units"), "RdBu_r", (0, 2))
    _heat(deviation, view["deviation"], view["rows"], "Its standard deviation over units", "Greys", (0, None))
    _tokens_along(deviation, _short(view["tokens"], label))


def _draw_histograms(figure: Any, view: View, label: Label) -> None:
    panels = figure.subplots(1, 3)
    for axes, (key, counts) in zip(panels, view["counts"].items(), strict=True):
        edges = [n / len(counts) for n in range(len(counts) + 1)]
        axes.stairs([100 * count / sum(counts) for count in counts], edges, fill=True)
        axes.set(xlim=(0, 1), xlabel=_HISTOGRAMS[key])
    panels[0].set_ylabel("%")
    lines = f"{view['lines']:,} line{'s' * (view['lines'] > 1)}"
    figure.suptitle(_title(view, f"Gates over {lines}"), fontsize=10)


def _draw_attention(figure: Any, view: View, label: Label) -> None:
    axes = figure.subplots()
    _heat(axes, view["weights"], _short(view["target"], label), "Attention from each target token to the source")
    _tokens_along(axes, _short(view["tokens"], label))


def _likeliest(view: View) -> list[str]:
    return sorted(view["probabilities"], key=view["probabilities"].get, reverse=True)[:_MOST_LABELS]


def _draw_label(figure: Any, view: View, label: Label) -> None:
    axes = figure.subplots()
    names = _likeliest(view)
    bars = axes.barh(range(len(names)), [view["probabilities"][name] for name in names])
    axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.set_yticks(range(len(names)), _short(names, label))
    axes.set(xlim=(0, 1.08), ylim=(len(names) - 0.5, -0.5), xlabel="probability")
    axes.set_title(f"Predicted label: {label(view['label'])}", loc="left")


def _room(tokens: Sequence[str]) -> float:
    """For these labels side by side. East Asian letters are twice as wide."""
    widths = [sum(2 if character > "\u2e7f" else 1 for character in token) for token in tokens]
    return _LETTER * min(_LONGEST_LABEL, max(widths, default=0))


def _height(view: View) -> float:
    if view["view"] == "histograms":
        return 2.0
    if view["view"] == "label":
        return _CELL * len(_likeliest(view)) + 0.9
    if view["view"] == "stack":
        rows = _stack_heights(view) + [_room(view["tokens"]) / _CELL] * (len(view["tokens"]) > _TALL)
    else:
        rows = [len(view["rows"]) + 1.5] * 2 if "rows" in view else [len(view["target"])]
    return _CELL * sum(rows) + 0.35 * len(rows) + _room(view["tokens"]) + 0.3


_DRAW = {
    "label": _draw_label,
    "stack": _draw_stack,
    "gates": _draw_by_token,
    "rounds": _draw_by_token,
    "histograms": _draw_histograms,
    "attention": _draw_attention,
}


def draw_views(views: Sequence[View], path: Path) -> None:
    texts = [token for view in views for key in ("tokens", "target", "probabilities") for token in view.get(key, ())]
    columns = max(len(view.get("tokens", ())) for view in views)
    heights = [_height(view) for view in views]
    with canvas(path, (max(7.5, _CELL * columns + 3), sum(heights)), [*texts, "\u2026"]) as (figure, label):
        parts = figure.subfigures(len(views), squeeze=False, height_ratios=heights)
        for [part], view in zip(parts, views, strict=True):
            _DRAW[view["view"]](part, view, label)
