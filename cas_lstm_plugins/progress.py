"""Showing a long job as it goes: live in a terminal or a notebook, and as an occasional line in a log."""

import contextlib
import html
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

Show = Callable[..., None]  # takes a line, and then perhaps the share that is done and a line about that
_SECONDS_BETWEEN_LINES = 30


def _in_notebook() -> bool:
    """Jupyter's kernel runs in Colab and in editors too."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class Progress:
    """Where progress goes.

    Args:
        shown: False for nowhere, True for standard error or the notebook's cell, or a console.
    """

    def __init__(self, shown: bool | Console) -> None:
        self._in_notebook = shown is True and _in_notebook()
        if not isinstance(shown, Console):  # Jupyter asks for colours, which rich would take for a terminal
            is_terminal = None if shown and not self._in_notebook else False
            shown = Console(
                stderr=not self._in_notebook, quiet=not shown, force_terminal=is_terminal, force_jupyter=False
            )
        self._console = shown

    def note(self, message: str, style: str | None = None) -> None:
        """A line that stays."""
        self._console.print(Text(message), style=style, soft_wrap=True)

    def live(self, first_line: str) -> contextlib.AbstractContextManager[Show]:
        """Gives a function that replaces what is shown, which goes away at the end."""
        if self._in_notebook:
            return self._in_cell(first_line)
        return self._on_terminal(first_line) if self._console.is_terminal else self._in_log()

    @contextlib.contextmanager
    def _in_cell(self, first_line: str) -> Iterator[Show]:
        from IPython.display import DisplayHandle  # type: ignore[import-not-found, unused-ignore]

        def show(line: str, share: float | None = None, about: str = "") -> None:
            bar = "<progress></progress>" if share is None else f'<progress value="{share:.3f}"></progress>'
            text = f"{line}, {about}" if about else line
            output.update({"text/html": f"{bar} {html.escape(text)}", "text/plain": text}, raw=True)

        output = DisplayHandle()
        output.display({"text/plain": ""}, raw=True)
        show(first_line)
        try:
            yield show
        finally:
            output.update({"text/plain": ""}, raw=True)

    @contextlib.contextmanager
    def _on_terminal(self, first_line: str) -> Iterator[Show]:
        spinner = Spinner("dots", Text(first_line))

        def show(line: str, share: float | None = None, about: str = "") -> None:
            if share is None:
                spinner.update(text=Text(line))
                return
            bar = Table.grid(padding=(0, 1))
            bar.add_row(ProgressBar(total=1, completed=share, width=40), Text(about))
            live.update(Group(bar, Text(line)))

        with Live(spinner, console=self._console, transient=True, redirect_stdout=False) as live:
            yield show

    @contextlib.contextmanager
    def _in_log(self) -> Iterator[Show]:
        last_line = time.monotonic()

        def show(line: str, share: float | None = None, about: str = "") -> None:
            nonlocal last_line
            if share is not None and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                self.note(f"{line}, {about}")

        yield show
