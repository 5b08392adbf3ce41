"""Using a model needs no fairseq: every command and method gives the same with it unimportable."""

import contextlib
import io
import json
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

import cas_lstm_plugins
from casctl.app import app

ROOT = Path(__file__).parent.parent.parent
LINES = ["der Hund sieht die Katze", "the dog sees the cat"]
PAIRS = "good,bad\nthe dog sees the cat,dog the sees cat the\n"
DYNAMIC = "--dynamic --dynamic-batches 1 --dynamic-lr 1e-4 --dynamic-decay 0 --dynamic-epsilon 1e-3 --dynamic-window 20"
FOR_ALL = ["evaluate {0}/export --data {0}/data --json", "embed {0}/export --input lines.txt --output vectors.npz"]
FOR_TRANSLATORS = [
    "translate {0}/export --input lines.txt --nbest 2",
    "translate {0}/run --input lines.txt --sample --seed 1",
]
FOR_LANGUAGE_MODELS = [
    "score {0}/export --input lines.txt",
    "generate {0}/export --prompt the --samples 2 --max-tokens 8 --seed 1",
    "syntax {0}/export pairs.csv --json",
]
COMMANDS = {
    "cas-lstm": [*FOR_TRANSLATORS, "score {0}/export --input lines.txt --reference lines.txt"],
    "stack-translation": FOR_TRANSLATORS,
    "stack-lm": [*FOR_LANGUAGE_MODELS, "parse {0}/export --input lines.txt"],
    "mogrifier": [*FOR_LANGUAGE_MODELS, "evaluate {0}/export --data {0}/data --json " + DYNAMIC],
    "classifier": ["classify {0}/export --input lines.txt"],
}
METHODS = {
    "cas-lstm": ["translate", "align"],
    "stack-translation": ["translate"],
    "stack-lm": ["score", "parse"],
    "mogrifier": ["score"],
    "classifier": ["classify"],
}


def use_everything():
    """What the commands print and write, and what the methods give, for the stored models in this folder."""
    results = {}
    for name, commands in COMMANDS.items():
        for command in [*commands, *FOR_ALL, "inspect {0}/export --input lines.txt --json"]:
            with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), write_through=True)) as printed:
                assert not app(command.format(name).split(), standalone_mode=False)
            printed = printed.buffer.getvalue().decode()
            if command.startswith("embed"):
                printed = {key: array.tolist() for key, array in np.load("vectors.npz").items()}
                Path("vectors.npz").unlink()
            results[command.format(name)] = printed
        model = cas_lstm_plugins.load(f"{name}/export")
        results |= {f"{name}.{method}": repr(getattr(model, method)(LINES)) for method in METHODS[name]}
        results[f"{name}.embed"] = model.embed(LINES).tolist()
    return results


@pytest.fixture
def stored(tmp_path, monkeypatch, casctl):  # that fixture keeps the commands from changing the environment
    with tarfile.open(ROOT / "tests/stored/format-1.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(tmp_path)
    (tmp_path / "lines.txt").write_text("\n".join(LINES))
    (tmp_path / "pairs.csv").write_text(PAIRS)
    monkeypatch.chdir(tmp_path)


def test_every_use_of_a_model_gives_the_same_without_fairseq(stored):
    script = f"""
import json, pathlib, sys
sys.modules |= dict.fromkeys(["fairseq", "fairseq_cli", "hydra", "omegaconf"])  # importing these then fails
sys.path[:0] = {[str(folder) for folder in (ROOT, ROOT / "cli", Path(__file__).parent)]}
from cas_lstm_plugins.ops import linear
from test_without_fairseq import use_everything
linear._tokens_announced = 1 << 30  # so that both processes run the same kernels
pathlib.Path("without.json").write_text(json.dumps(use_everything()))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert "fairseq" in sys.modules
    expected = use_everything()
    assert all(expected.values())
    assert json.loads(Path("without.json").read_text()) == expected
