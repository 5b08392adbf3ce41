"""The operators' tests on the device, and a short run of each kind of model through `casctl`."""

import contextlib
import io
import json
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cas_lstm_plugins
from benchmarks.gpu.corpora import casctl
from cas_lstm_plugins.architectures import ARCHITECTURES
from cas_lstm_plugins.storage import run_folder
from cas_lstm_plugins.training.events import package_warning

ROOT = Path(__file__).resolve().parents[2]
UPDATES = 6  # before the resume, and again after it
_VERDICT = re.compile(
    r"(?P<level>INFO|WARNING) \| cas_lstm_plugins\."
    r"(?:ops\.\S+ \| |plugin\.replay \| |\S+ \| (?=back end: ))(?P<message>.*)"
)


@dataclass(frozen=True)
class Model:
    arch: str
    corpus: str  # a key of `CORPORA`
    flags: tuple[str, ...] = ()


MODELS = [
    Model("cas_lstm_tiny", "iwslt", ("--max-tokens", "200")),
    Model("stack_transformer_tiny", "iwslt", ("--max-tokens", "200")),
    Model("mogrifier_lm_tiny", "ptb"),
    Model("stack_transformer_lm_tiny", "ptb", ("--max-tokens", "200")),
    Model("stack_rnn_lm_cfl", "ptb"),
    Model("cas_classifier_tiny", "pairs"),
    Model("mogrifier_reverse_copy", "copy", ("--parameter-budget", "50k", "--batch-size", "16")),
]


def operator_test_files() -> list[Path]:
    """Those that may have tests for the device which pytest's --device names."""
    files = ROOT.glob("tests/ops/test_*.py")
    return sorted(path for path in files if re.search(r'[ (]device[,)]|"device"', path.read_text(encoding="utf-8")))


class _DeviceTests:
    """A pytest plugin that keeps the tests with the `device` fixture. The rest would do the same on any machine."""

    count = 0

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        items[:] = [item for item in items if "device" in item.fixturenames]

    def pytest_collection_finish(self, session: Any) -> None:
        self.count = len(session.items)


def run_tests(*arguments: str) -> Iterator[tuple[str, list[str]]]:
    """Run pytest on the device's tests among these. Yields their number, as "notes"."""
    import pytest

    selection = _DeviceTests()
    status = pytest.main(["-q", "-p", "no:cacheprovider", *arguments], plugins=[selection])
    yield "notes", [f"{selection.count} tests"]
    _require(status in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED), f"pytest ended with {status!r}.")


def _require(condition: object, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


def _train_and_resume(model: Model, data: Path, run: Path, precision: str, processes: int) -> None:
    options = ["--arch", model.arch, "--out", run, "--precision", precision, "--processes", processes]
    for limit in (UPDATES, 2 * UPDATES):
        casctl("train", data, *options, "--max-updates", limit, "--", "--log-interval", 1, *model.flags)
    events = [event for event in run_folder.read_metrics(run) if event["event"] != "epoch"]
    _require(all(event["loss"] is not None for event in events), "A loss is not finite.")
    updates = [event["updates"] for event in events if event["event"] == "train"]
    _require(updates == list(range(1, 2 * UPDATES + 1)), f"The run made the updates {updates}.")
    log = (run / run_folder.LOG).read_text(encoding="utf-8")
    _require(f"@ {UPDATES} updates)" in log.partition("Loaded checkpoint")[2], "The second start did not resume.")


def _decode(model: Model, run: Path) -> None:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        casctl("evaluate", run, "--split", "test", "--json")
    print(output.getvalue())
    numbers = [value for value in json.loads(output.getvalue()).values() if isinstance(value, float)]
    _require(numbers and all(map(math.isfinite, numbers)), "The evaluation has no finite metrics.")
    if ARCHITECTURES[model.arch].task == "lm":  # evaluating a language model decodes nothing
        _require(len(cas_lstm_plugins.load(run).generate(["", ""])) == 2, "Two prompts did not give two texts.")


def verdicts_in(log: str) -> list[str]:
    """A log's different lines on which back end runs, and on whether each fast path does."""
    return list(dict.fromkeys(found["message"] for found in _VERDICT.finditer(log)))


def require_fast_paths(log: str) -> None:
    """A GPU run that fell back has not checked our kernels. A fast path may be slower, but not faulty or untried."""
    faults = [found["message"] for found in _VERDICT.finditer(log) if found["level"] == "WARNING"]
    _require(not faults, " ".join(faults))
    verdicts = verdicts_in(log)
    _require("back end: triton" in verdicts or os.environ.get("CAS_BACKEND"), "The Triton back end did not run.")
    _require(any(verdict.startswith("replay ") for verdict in verdicts), "Replay was not tried.")


def check_model(
    model: Model, data: Path, run: Path, precision: str, processes: int, on_gpu: bool
) -> Iterator[tuple[str, list[str]]]:
    """Train, resume and decode. Yields the trainers' warnings as "notes", and their "verdicts"."""
    _train_and_resume(model, data, run, precision, processes)
    log = (run / run_folder.LOG).read_text(encoding="utf-8")
    yield "notes", sorted(set(filter(None, map(package_warning, log.splitlines()))))
    yield "verdicts", verdicts_in(log)
    _decode(model, run)
    if on_gpu:
        require_fast_paths(log)
