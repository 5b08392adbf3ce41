"""Which of the flags that a run remembers may be used again.

A run may come from anyone, and fairseq has flags that import a folder, write to a path or `eval` their value. So a
remembered flag counts only if it is known to be a plain setting. Any other must be typed again at each start.
"""

import argparse
import re
import shlex
from collections.abc import Container, Mapping
from pathlib import Path

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.training import checks, flags
from cas_lstm_plugins.training.flags import Flags

_FLAG = re.compile(r"--[a-z][a-z0-9-]*")
_NOT_A_VALUE = re.compile(r"-(?![\d.])")  # argparse would take it for another flag

# The flags that take free text and are plain settings all the same, with the form of that text.
_NUMBERS = r"[-+\d.eE,:'\"()\[\]{}\s]*|True|False"
_NAMES = r"[\w@#,+ -]*"
_FORMS = {
    **dict.fromkeys(["--lr", "--update-freq", "--max-tokens-valid", "--batch-size-valid"], _NUMBERS),
    **dict.fromkeys(["--adam-betas", "--adamax-betas", "--lamb-betas", "--adafactor-eps"], _NUMBERS),
    **dict.fromkeys(["--total-num-update", "--phase-ratio", "--epoch2lr", "--update2lr"], _NUMBERS),
    "--update-epoch-batch-itr": _NUMBERS,
    **dict.fromkeys(["--train-subset", "--valid-subset", "--gen-subset", "--shorten-data-split-list"], _NAMES),
    **dict.fromkeys(["--eval-bleu-detok", "--eval-bleu-remove-bpe", "--eval-bleu-tokenizer"], _NAMES),
    **dict.fromkeys(["--best-checkpoint-metric", "--distributed-backend"], _NAMES),
    **dict.fromkeys(["--eval-bleu-args", "--eval-bleu-detok-args"], r"[^/\\]*"),  # JSON
    "--task": r"cas_\w+|translation|language_modeling",  # other tasks read files that name further files
}
# These take no free text, and still reach outside the run.
_OUTWARD = {"--azureml-logging", "--use-plasma-view", "--bpe", "--help"}


def _refusal(run: Path, name: str, values: list[str], remedy: str) -> UserError:
    flag = shlex.join([name, *values])
    return UserError(f"{run} remembers the flag {flag:.200}, which is not taken from a stored folder. {remedy}")


def _type_it_again(run: Path, name: str, values: list[str]) -> UserError:
    return _refusal(run, name, values, "If it is your own, give it again after `--`.")


def check_before_parsing(run: Path, remembered: Flags) -> None:
    """Refuse what would be unsafe even to show to fairseq's parser, which imports a --user-dir."""
    for name, values in remembered.items():
        if not _FLAG.fullmatch(name) or name in checks.RESERVED_FLAGS or any(map(_NOT_A_VALUE.match, values)):
            raise _refusal(run, name, values, "casctl never stores that; remove it from the run's manifest.json.")
        if name in _OUTWARD or (name in _FORMS and not re.fullmatch(_FORMS[name], " ".join(values))):
            raise _type_it_again(run, name, values)


def check_free_text(
    run: Path, remembered: Flags, actions: Mapping[str, argparse.Action], model_options: Container[str]
) -> None:
    """Refuse the flags whose value could be a path or code. `actions` are those of fairseq's parser, by flag."""
    for name, values in flags.without(remembered, _FORMS).items():
        action = actions.get(name)  # parsing refuses an unknown flag
        is_plain = action is None or action.nargs == 0 or action.choices or action.type in (int, float)
        if not is_plain and name not in model_options:
            raise _type_it_again(run, name, values)
