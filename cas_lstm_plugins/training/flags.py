"""fairseq's command-line flags as a mapping, in which later settings replace earlier ones."""

import argparse
import dataclasses
import re
import shlex
from collections.abc import Container, Mapping, Sequence
from typing import Any, NoReturn

import cas_lstm_plugins
from cas_lstm_plugins.architectures.base import flag_name
from cas_lstm_plugins.errors import UserError, unknown_choice
from cas_lstm_plugins.inference.building import model_config

Flags = dict[str, list[str]]

# fairseq's second names. Rules about a flag, and replacing a preset's value, need it to have just one.
ALIASES = {
    "-a": "--arch",
    "-s": "--source-lang",
    "-t": "--target-lang",
    "--combine-val": "--combine-valid-subsets",
    "--local_rank": "--device-id",
    "--max-sentences": "--batch-size",
    "--max-sentences-valid": "--batch-size-valid",
    "--nval": "--max-valid-steps",
    "--save-async": "--write-checkpoints-asynchronously",
    "--wd": "--weight-decay",
}


def from_settings(settings: Mapping[str, Any]) -> Flags:
    """{"max_tokens": 9, "cpu": True} -> --max-tokens 9 --cpu. None and False give no flag."""
    given = {option: value for option, value in settings.items() if value is not None and value is not False}
    return {flag_name(option): [] if value is True else [str(value)] for option, value in given.items()}


def normalised(flags: Flags) -> Flags:
    """With each flag under its first name. Of two spellings, the later one counts."""
    return {ALIASES.get(name, name): values for name, values in flags.items()}


def without(flags: Flags, names: Container[str]) -> Flags:
    return {name: values for name, values in flags.items() if name not in names}


def _grouped(words: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Each flag, under its first name, with its values."""
    groups: list[tuple[str, list[str]]] = []
    for word in words:
        if re.match(r"--?[A-Za-z]", word):
            name, equals, value = word.partition("=")
            if name[:2] in ALIASES and name not in ALIASES:  # a short flag with its value attached, as in -sde
                name, equals, value = word[:2], "=", word[2:]
            groups.append((ALIASES.get(name, name), [value] if equals else []))
        elif not groups:
            raise UserError(f"'{word}' is neither an option of casctl train nor a fairseq flag. Flags begin with --.")
        else:
            groups[-1][1].append(word)
    return groups


def from_words(words: Sequence[str]) -> Flags:
    """["--max-sentences=4", "--cpu"] -> {"--batch-size": ["4"], "--cpu": []}."""
    return dict(_grouped(words))


def check_given_once(words: Sequence[str]) -> None:
    """For flags that a user typed in one place, where the later of two values would silently replace the other."""
    first: Flags = {}
    for name, values in _grouped(words):
        if first.setdefault(name, values) != values:
            both = " and ".join(map(shlex.join, (first[name], values)))
            raise UserError(f"{name} is given twice, as {both}. Give it once.")


def values(flags: Flags) -> dict[str, str]:
    """{"--max-tokens": ["9"]} -> {"max_tokens": "9"}."""
    return {name.lstrip("-").replace("-", "_"): " ".join(words) for name, words in flags.items()}


def to_words(flags: Flags) -> list[str]:
    return [word for name, values in flags.items() for word in (name, *values)]


def as_typed(settings: Mapping[str, Any]) -> str:
    return shlex.join(to_words(from_settings(settings)))


def model_options(arch: str) -> list[tuple[str, Any, str]]:
    """Each model option's flag, value in this architecture, and help."""
    config = model_config(arch)
    options = [option for option in dataclasses.fields(config) if option.name != "_name"]
    return [(flag_name(option.name), getattr(config, option.name), option.metadata["help"]) for option in options]


def _parse_known(words: Sequence[str]) -> tuple[argparse.Namespace, list[str], dict[str, argparse.Action]]:
    """The parsed arguments, the words left over, and all flags that would have been accepted."""
    cas_lstm_plugins.register()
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


def actions(words: Sequence[str]) -> dict[str, argparse.Action]:
    """How fairseq-train reads each flag that goes with the components which these arguments choose."""
    return _parse_known(words)[2]


def unknown(words: Sequence[str]) -> set[str]:
    """The flags among fairseq-train's arguments that it would not know."""
    return {word for word in _parse_known(words)[1] if word.startswith("--")}


def parse(words: Sequence[str]) -> argparse.Namespace:
    """What fairseq-train would make of these arguments, with its complaints as `UserError`."""
    args, rest, known = _parse_known(words)
    if rest and rest[0].startswith("-"):
        raise unknown_choice("fairseq flag", rest[0], known)
    if rest:
        raise UserError(f"'{rest[0]}' follows a fairseq flag that takes no further value. Leave it out.")
    return args
