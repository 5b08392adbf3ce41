"""casctl download"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cas_lstm_plugins.corpora.catalogue import CORPORA
from casctl import terminal


def download(
    corpus: Annotated[str, Argument(help=f"One of: {', '.join(CORPORA)}.")],
    out: Annotated[Path, Option(help="A new folder for the text files.")],
    mirror: Annotated[Path | None, Option(help="Take the original files from this folder, not the network.")] = None,
) -> None:
    """Fetch or generate a corpus as plain text."""
    from cas_lstm_plugins.corpora import download as corpora

    with terminal.status("Starting") as announce:
        credit = corpora.download(corpus, out, mirror, announce)
    terminal.note(f"{credit}.\nWrote {', '.join(sorted(path.name for path in out.iterdir()))} to {out}.")
