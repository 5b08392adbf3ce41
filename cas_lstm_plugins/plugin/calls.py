"""What the rest of this project asks of fairseq. Each function imports it only when called, and mends it first."""

from __future__ import annotations

import argparse
import importlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.plugin import patches
from cas_lstm_plugins.text.vocabularies.subwords import SPECIALS

if TYPE_CHECKING:
    from fairseq.data import Dictionary

    from cas_lstm_plugins.plugin.adapters import Adapter


def register() -> None:
    """`cas_lstm_plugins.register`."""
    patches.apply()
    for part in ("criterions", "adapters", "optim", "tasks"):
        importlib.import_module(f"cas_lstm_plugins.plugin.{part}")


def check_installation() -> set[str]:
    """Raise if fairseq lacks a part that training needs. Gives the names of the architectures that it knows."""
    register()
    from fairseq.data.data_utils_fast import batch_by_size_vec  # noqa: F401 (compiled, and needed by every training)
    from fairseq.models import ARCH_MODEL_REGISTRY

    from cas_lstm_plugins.plugin.patches import hooks

    hooks.install()
    return set(ARCH_MODEL_REGISTRY)


def parse_training_flags(words: Sequence[str]) -> tuple[argparse.Namespace, list[str], dict[str, argparse.Action]]:
    """What fairseq-train makes of these arguments, the words left over, and all flags that it would have accepted."""
    register()
    from fairseq import options

    def refuse(message: str) -> NoReturn:
        raise UserError(f"fairseq does not accept this: {message}.")

    parser = options.get_training_parser()
    parser.error = refuse
    try:
        args, rest = options.parse_args_and_arch(parser, list(words), parse_known=True)
    except ValueError as error:
        if isinstance(error, UserError):
            raise
        refuse(str(error))
    except (SyntaxError, NameError) as error:  # fairseq reads lists of numbers, such as --lr, with eval()
        value = getattr(error, "text", None) or getattr(error, "name", "")
        refuse(f"'{value}' is not a number. Write it as in 0.001 or 1e-3")
    return args, rest, parser._option_string_actions


def train() -> None:
    """Run fairseq-train with this process's arguments."""
    register()  # first, since it imports fairseq faster; --user-dir then finds the package loaded
    from fairseq_cli.train import cli_main

    cli_main()


def dictionary(pieces: Sequence[str]) -> Dictionary:
    """fairseq's form of a vocabulary's pieces, which begin with the special symbols."""
    register()
    from fairseq.data import Dictionary

    symbols = Dictionary()
    for piece in pieces[SPECIALS:]:
        symbols.add_symbol(piece)
    return symbols


def build_model(args: argparse.Namespace, pieces: Sequence[str], details: Mapping[str, Any]) -> Adapter:
    """The model that fairseq-train builds from its parsed arguments, for a vocabulary and a manifest's `details`."""
    symbols = dictionary(pieces)
    from fairseq.models import ARCH_MODEL_REGISTRY

    task = argparse.Namespace(source_dictionary=symbols, target_dictionary=symbols, cfg=args, **details)
    return ARCH_MODEL_REGISTRY[args.arch].build_model(args, task)


def copy_checkpoint(source: Path, target: Path) -> None:
    """As fairseq's saving does, with the patch by which a kill leaves `target` whole."""
    patches.apply()
    from fairseq.file_io import PathManager

    PathManager.copy(str(source), str(target), overwrite=True)
