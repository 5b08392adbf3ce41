"""casctl export"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cas_lstm_plugins.experiments.model_card import model_card
from cas_lstm_plugins.training.export import FORMATS, PLAIN
from cas_lstm_plugins.training.export import export as export_run
from casctl.display import terminal

_OWN_TEXT = {
    "word": "Its word vocabulary is your own text: dict.txt lists the words, names and numbers too. Read it first. ",
    "subword": "Its subwords are pieces of your own text, and include its frequent words and names. ",
}


def export(
    run: Annotated[Path, Argument(metavar="RUN", help="A folder from `casctl train`; with --format, an export too.")],
    out: Annotated[Path, Option(help="The new model folder.")],
    average: Annotated[int | None, Option(min=1, help="Take the mean of this many last checkpoints.")] = None,
    even_if_worse: Annotated[
        bool, Option("--even-if-worse", help="Export the mean even if the best checkpoint beats it on validation.")
    ] = False,
    checkpoint: Annotated[
        str | None, Option(metavar="best|last", help="Which single checkpoint to take.", show_default="best")
    ] = None,
    format: Annotated[
        str, Option(metavar="|".join(FORMATS), help="With hugging-face, transformers can open a language model too.")
    ] = PLAIN,
    share: Annotated[
        bool, Option("--share", help="Say what of your own text the export holds, before others get it.")
    ] = False,
) -> None:
    """Write a run's model as safetensors, JSON, its tokeniser and a model card: small, and safe to load."""
    with terminal.status("Exporting"):
        manifest = export_run(
            run, out, checkpoint, average, even_if_worse=even_if_worse, card=model_card, format=format
        )
    updates = manifest.updates
    taken = "the mean of the weights at updates" if len(updates) > 1 else "the weights at update"
    terminal.note(f"Wrote {out} with {taken} {', '.join(map(str, updates))}.")
    if share:
        own_text = _OWN_TEXT.get(manifest.unit, "")
        terminal.note(f"It holds no path. {own_text}Any model can repeat what it was trained on.")
