"""No command drops an option for being given twice."""

import pytest
import typer
from typer.core import TyperOption

from casctl.app import app


def commands(group, words=()):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, (*words, name))
        else:
            yield pytest.param((*words, name), command, id=" ".join((*words, name)))


@pytest.mark.parametrize(("words", "command"), list(commands(typer.main.get_command(app))))
def test_every_option_with_one_value_is_refused_the_second_time(casctl, words, command):
    for option in command.params:
        is_repeatable = option.multiple or option.name in command.repeatable
        if isinstance(option, TyperOption) and not (option.is_flag or is_repeatable):
            first, second = ([value] * option.nargs for value in "12")
            refusal = casctl(*words, option.opts[0], *first, option.opts[-1], *second, status=1).err
            assert f"{option.opts[0]} is given 2 times" in refusal


@pytest.mark.parametrize(
    ("command", "words", "flag"),
    [
        ("train", ["--", "--lr", "0.1", "--lr=0.2"], "--lr"),
        ("train", ["--", "--batch-size", "4", "--max-sentences", "8"], "--batch-size"),
        ("train", ["--max-updates", "4", "--", "--max-update", "8"], "--max-update"),
        ("sweep", ["--", "--dropout", "0.1", "--dropout", "0.2"], "--dropout"),
        ("sweep", ["--model", "a=--lr 0.1 --lr 0.2"], "--lr"),
    ],
)
def test_a_fairseq_flag_has_one_value(casctl, tmp_path, command, words, flag):
    start = [command, tmp_path / "data", "--arch", "cas_lstm_tiny", "--out", tmp_path / "out"]
    assert f"{flag} is given twice" in casctl(*start, *words, status=1).err


def test_a_models_flags_override_those_of_its_sweep(casctl, data, tmp_path):
    models = ["--model", "a", "--model", "b=--lr 0.25", "--seeds", 1, "--dry-run"]
    shown = casctl("sweep", data, "--arch", "cas_lstm_tiny", "--out", tmp_path, *models, "--", "--lr", 0.5).out
    first, second = shown.splitlines()
    assert "--lr 0.5 " in first and "--lr 0.25 " in second
