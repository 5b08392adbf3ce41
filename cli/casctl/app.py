"""The `casctl` program. Commands import torch and fairseq only when they run, so that --help loads no torch."""

import contextlib
import errno
import io
import os
import signal
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

import cas_lstm_plugins
from cas_lstm_plugins.processes import collect_garbage_rarely
from casctl.commands import (
    classify,
    compare,
    download,
    embed,
    estimate,
    evaluate,
    export,
    generate,
    installation,
    parse,
    pictures,
    preprocess,
    report,
    score,
    sweep,
    syntax,
    train,
    translate,
)
from casctl.display import terminal, usage

app = typer.Typer(cls=usage.Group, no_args_is_help=True, pretty_exceptions_enable=False, add_completion=False)
app.command(cls=usage.Command)(download.download)
app.add_typer(preprocess.app, name="preprocess")
app.command(cls=usage.Command)(train.train)
app.command(cls=usage.Command)(translate.translate)
app.command(cls=usage.Command)(generate.generate)
app.command(cls=usage.Command)(classify.classify)
app.command(cls=usage.Command)(evaluate.evaluate)
app.command(cls=usage.Command)(score.score)
app.command(cls=usage.Command)(syntax.syntax)
app.command(cls=usage.Command)(parse.parse)
app.command(cls=usage.Command)(embed.embed)
app.command(cls=usage.Command)(sweep.sweep)
app.command(cls=usage.Command, context_settings=compare.SETTINGS)(compare.compare)
app.command(cls=usage.Command)(report.report)
app.command(cls=usage.Command)(pictures.inspect)
app.command(cls=usage.Command)(pictures.plot)
app.command(cls=usage.Command)(export.export)
app.command(cls=usage.Command)(installation.archs)
app.command(cls=usage.Command)(installation.doctor)
app.command(cls=usage.Command)(installation.user_dir)
app.command(cls=usage.Command, hidden=True)(estimate.estimate)


def _print_version(asked: bool) -> None:
    if asked:
        print(cas_lstm_plugins.__version__)
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """From raw text to a trained model and back. Results go to stdout; progress and warnings to stderr."""
    if context.invoked_subcommand not in ("train", "sweep", "estimate"):
        # torch and oneDNN each keep a kernel for the last 1,024 shapes. Decoding meets new ones all the time, so
        # memory would grow by hundreds of megabytes for no gain.
        for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(cache, "32")


def _replace_closed_streams() -> None:
    """Python makes a closed stream None, and would give its number to the next file that is opened.

    Input and output get a device that is open the wrong way, so that only a command that uses them fails.
    """
    for name, access, mode in (("stdin", os.O_WRONLY, "r"), ("stdout", os.O_RDONLY, "w"), ("stderr", os.O_WRONLY, "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, access), mode, encoding="utf-8"))


@contextlib.contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """By an exception, as Ctrl-C does, so that partial output is removed."""
    received = []

    def stop(number: int, frame: object) -> None:
        received.append(number)
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, stop)
    try:
        yield
    except Exception:
        if received:  # a library that was being imported has made another error of ours
            sys.exit(128 + received[0])
        raise


def _run() -> None:
    try:
        with _exiting_on_signals():
            app(prog_name="casctl")
    finally:
        try:
            sys.stdout.flush()  # now, while a failure can still be explained
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python tries again as it exits
            raise


def _explain(error: OSError) -> str:
    if error.errno == errno.EBADF:
        return "Standard input or output is closed. Open it, or name a file in its place."
    remedy = "Free some space and run again." if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Check the path."
    return f"{error.filename or 'A file could not be written'}: {error.strerror or error}. {remedy}"


def main() -> None:
    collect_garbage_rarely()
    _replace_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape", newline="\n")
    terminal.show_warnings()
    try:
        _run()
    except cas_lstm_plugins.UserError as error:
        terminal.fail(str(error))
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os._exit(1)
    except OSError as error:
        terminal.fail(_explain(error))
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not any(sign in str(error) for sign in ("out of memory", "allocate")):
            raise
        terminal.fail("Out of memory. Lower --batch-size, --beam or the size of the model.")
