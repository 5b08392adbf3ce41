"""fairseq's command-line flags as a mapping, in which later settings replace earlier ones."""

import argparse
import dataclasses
import re
import shlex
from collections.abc import Container, Mapping, Sequence
from typing import Any

from cas_lstm_plugins.architectures.base import flag_name
from cas_lstm_plugins.errors import UserError, unknown_choice
from cas_lstm_plugins.inference.building import model_config
from cas_lstm_plugins.plugin import calls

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
    options = dataclasses.fields(config)
    return [(flag_name(option.name), getattr(config, option.name), option.metadata["help"]) for option in options]


def actions(words: Sequence[str]) -> dict[str, argparse.Action]:
    """How fairseq-train reads each flag that goes with the components which these arguments choose."""
    return calls.parse_training_flags(words)[2]


def unknown(words: Sequence[str]) -> set[str]:
    """The flags among fairseq-train's arguments that it would not know."""
    return {word for word in calls.parse_training_flags(words)[1] if word.startswith("--")}


def parse(words: Sequence[str]) -> argparse.Namespace:
    """What fairseq-train would make of these arguments, with its complaints as `UserError`."""
    args, rest, known = calls.parse_training_flags(words)
    if rest and rest[0].startswith("-"):
        raise unknown_choice("fairseq flag", rest[0], known)
    if rest:
        raise UserError(f"'{rest[0]}' follows a fairseq flag that takes no further value. Leave it out.")
    return args
