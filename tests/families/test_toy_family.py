"""A task that shared code has never heard of goes from preprocessing to comparison, by one `Family`."""

import json
import math
import re
from dataclasses import dataclass

import pytest

from cas_lstm_plugins.experiments import evaluations
from cas_lstm_plugins.families import FAMILIES, LANGUAGE_MODELLING, Family
from cas_lstm_plugins.families.loading import open_model
from cas_lstm_plugins.files import atomic_dir
from cas_lstm_plugins.inference.evaluation import EvalOptions, Evaluation
from cas_lstm_plugins.inference.metrics import METRICS, Metric, Metrics
from cas_lstm_plugins.storage import data_folder, data_writing
from cas_lstm_plugins.text.vocabularies.symbols import Symbols
from casctl.display.data_summary import print_data_summary


@dataclass(frozen=True, kw_only=True)
class CountingInfo:
    modulus: int


@dataclass(frozen=True, kw_only=True)
class CountingMetrics(Metrics):
    next_right: float

    def summary(self, source):
        return [f"{self.split}: the next number is right for {self.next_right:.0f}% of lines"]

    def reported(self):
        return ["next_right"]


@dataclass(frozen=True, kw_only=True, eq=False)
class CountingOptions(EvalOptions):
    step: int = 1  # by which the next number should be higher


class CountingFamily(Family):
    name = "counting"
    title = "counting"
    main_command = "evaluate"
    metrics_type = CountingMetrics
    options_type = CountingOptions
    info_type = CountingInfo

    def preprocess(self, out, modulus):
        lines = [" ".join(str((start + step) % modulus) for step in range(6)) for start in range(modulus)]
        with atomic_dir(out) as folder:
            data_writing.keep_lines(lines, data_folder.text_path(folder, "valid"))
            writer = data_writing.DataWriter(folder, Symbols("word", map(str, range(modulus))))
            writer.write_lines({"train": lines * 40, "valid": lines})
            return writer.finish(task=self.name, unit="word", info=CountingInfo(modulus=modulus), settings={})

    def trains(self, architecture):
        return LANGUAGE_MODELLING.trains(architecture)

    def load(self, folders, runtime):
        return LANGUAGE_MODELLING.load(folders, runtime)

    def evaluate(self, folders, options, load, announce):
        split = self.find_split(folders[0], options.split, options.data_folder)
        modulus = folders[0].manifest.info(CountingInfo).modulus
        firsts = [int(line.split()[0]) for line in split.lines()]
        written = load().generate(map(str, firsts), temperature=0, max_tokens=1)
        right = [
            line == f"{first} {(first + options.step) % modulus}" for first, line in zip(firsts, written, strict=True)
        ]
        return Evaluation(metrics=CountingMetrics(split=split.name, next_right=100 * sum(right) / len(right)))


def test_a_new_task_needs_no_edit_to_shared_code(casctl, monkeypatch, tmp_path, capsys):
    family = CountingFamily()
    monkeypatch.setitem(FAMILIES, family.name, family)
    monkeypatch.setitem(METRICS, "next_right", Metric("Next number right", higher_is_better=True, decimals=0))
    data, run, model = (tmp_path / name for name in ("data", "run", "model"))
    print_data_summary(family.preprocess(data, modulus=7), data, as_json=False)
    assert "a vocabulary of 11" in capsys.readouterr().out

    casctl("train", data, "--arch", "stack_transformer_lm_tiny", "--out", run, "--max-updates", 60)
    casctl("export", run, "--out", model)
    assert casctl("evaluate", model, "--data", data).out == "valid: the next number is right for 100% of lines\n"
    assert casctl("evaluate", run, "--save", "mine").out == f"{run}: next_right 100.0000\n"
    assert "--beam is not for counting models" in casctl("evaluate", run, "--beam", 2, status=1).err
    other = evaluations.evaluate(open_model(run), "mine", evaluations.Request(options={"step": 2}), lambda stage: None)
    assert other.figures["next_right"] == 0  # a family's own option is in the key, so the saved result is not reused
    [stack] = json.loads(casctl("inspect", run, "--text", "1 2 3", "--json").out)["views"]
    assert stack["tokens"] == ["<s>", "1", "2", "3"] and math.isclose(sum(stack["top"][-1]), 1)
    assert "is a model for counting. Use `casctl evaluate`" in casctl("translate", run, status=1).err

    monkeypatch.delitem(FAMILIES, family.name)
    assert "for the task 'counting', which this release lacks" in casctl("evaluate", run, status=1).err


@pytest.mark.parametrize("package", ["storage", "training", "inference", "experiments", "analysis"])
def test_shared_code_names_no_task(package, pytestconfig):
    names = "|".join(map(re.escape, FAMILIES))
    pattern = re.compile(rf"[\"']({names})[\"']|families\.({names.replace(re.escape('-'), '_')})\b")
    files = sorted((pytestconfig.rootpath / "cas_lstm_plugins" / package).rglob("*.py"))
    assert files and not [path.name for path in files if pattern.search(path.read_text(encoding="utf-8"))]
