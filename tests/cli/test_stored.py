"""What earlier releases stored still opens, and gives what it gave then."""

import json
import re
import shlex
import tarfile
from pathlib import Path

import pytest
import torch

import cas_lstm_plugins
from cas_lstm_plugins.storage import run_folder

STORED = Path(__file__).parent.parent / "stored"
RECORDS = {
    (name, family): record
    for name in ("format-1", "release-675b1d9")
    for family, record in json.loads((STORED / f"{name}.json").read_bytes()).items()
}


def words_and_numbers(text):
    parts = re.split(r"(-?\d+\.\d+)", text)
    return parts[::2], list(map(float, parts[1::2]))


def calibrated(probabilities, run):
    """A run's probabilities of two labels have gained a temperature, as the changelog says."""
    [temperature] = cas_lstm_plugins.load(run).temperatures
    return torch.tensor(probabilities).view(-1, 2).log().div(temperature).softmax(1).flatten().tolist()


def unpack(name, folder):
    with tarfile.open(STORED / f"{name}.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)


@pytest.mark.parametrize("archives", [("format-1", "sweep-0.1.0"), ("release-675b1d9",)])
def test_a_released_sweep_gives_its_report_and_takes_another_seed(casctl, archives, tmp_path, monkeypatch):
    for name in archives:
        unpack(name, tmp_path)
    monkeypatch.chdir(tmp_path)
    released = json.loads(Path("sweep/results.json").read_bytes())
    assert json.loads(casctl("report", "sweep", "--json").out)["sweeps"][0]["tables"] == released["sweeps"][0]["tables"]

    command = released["sweeps"][0]["command"].replace("--seeds 1", "--seeds 2")
    _, *words = shlex.split(command.replace("--save-interval-updates 100", "--save-interval-updates 1000"))
    assert "Training 2 runs" in casctl(*words).err
    comparison = json.loads(casctl("compare", "sweep/mogrifier", "--against", "sweep/lstm", "--json").out)
    assert [len(group["values"]) for group in comparison["groups"]] == [2, 2]
    assert not [note for note in comparison["notes"] if "more than their seed" in note]


@pytest.mark.parametrize(("version", "family"), RECORDS)
def test_a_stored_family_gives_its_output_and_trains_on(casctl, version, family, tmp_path, monkeypatch):
    unpack(version, tmp_path)
    monkeypatch.chdir(tmp_path)
    record, data, run = RECORDS[version, family], f"{family}/data", f"{family}/run"
    for model, text in ((run, []), (f"{family}/export", ["--data", data])):
        words, scores = words_and_numbers(record["output"])
        output = casctl(*record["command"].format(model).split()).out
        if family == "classifier" and model == run:
            scores = calibrated(scores, run)
        assert scores and words_and_numbers(output) == (words, pytest.approx(scores, rel=1e-4, abs=2e-4))
        figures = json.loads(casctl("evaluate", model, *text, "--json").out)
        numbers = {name: value for name, value in record["figures"].items() if isinstance(value, int | float)}
        if family == "classifier" and model == run:
            assert figures["cross_entropy"] <= numbers.pop("cross_entropy") + 1e-6
        assert numbers and {name: figures[name] for name in numbers} == pytest.approx(numbers, rel=1e-3)
    before = run_folder.latest(Path(run)).updates
    casctl("train", data, "--arch", record["arch"], "--out", run, "--max-updates", before + 1)
    assert run_folder.latest(Path(run)).updates == before + 1
