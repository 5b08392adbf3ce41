"""The parts of `recipes/gpu_check.sh` that judge and report. The GitHub workflow runs the whole of it on a CPU."""

import contextlib
import logging
import os
import threading
import time

import pytest

from benchmarks.gpu import correctness, jobs, report, speed
from benchmarks.gpu.__main__ import Setup
from benchmarks.gpu.jobs import OUT_OF_TIME, Job, run_jobs
from cas_lstm_plugins.architectures import ARCHITECTURES
from cas_lstm_plugins.ops.fast_paths import Comparison, FastPath


def test_every_paper_model_is_timed_and_every_kind_of_model_is_trained():
    timed = {arch for archs in speed.PAPER_MODELS.values() for arch in archs}
    our_own = ("_tiny", "_small", "_stream", "_reversal")
    assert timed == {name for name in ARCHITECTURES if not name.endswith(our_own)}
    trained = {ARCHITECTURES[model.arch].model for model in correctness.MODELS}
    assert trained == {architecture.model for architecture in ARCHITECTURES.values()}


def test_goals_are_ratios_to_their_baselines_and_gaps_are_not_passes():
    seconds = {
        "cas_lstm_iwslt_de_en": 0.01,
        speed.baseline_of("cas_lstm_iwslt_de_en"): 0.04,
        "stack_transformer_lm_ptb": 0.03,
        speed.baseline_of("stack_transformer_lm_ptb"): 0.02,
        "cas_lstm_wmt_en_de": 0.1,
        "mogrifier_lm_ptb": 0.009,
        speed.validation_of("mogrifier_lm_ptb"): 0.36,
    }
    rows = [
        [cell.strip() for cell in row.split("|")[1:-1]] for row in report.goals_table(seconds, [], True).split("\n")
    ]
    by_arch = {row[0].split("`")[1]: row[2:] for row in rows[2:]}
    assert by_arch["cas_lstm_iwslt_de_en"] == ["0.25", "0.5", "yes"]
    assert by_arch["stack_transformer_lm_ptb"] == ["1.50", "1.25", "**no**"]
    assert by_arch["cas_lstm_wmt_en_de"] == ["not measured", "0.5", ""]
    assert by_arch["mogrifier_lm_ptb"] == ["0.60 h", "1 h", "yes"]  # 1,800 s of updates and 360 s of validations


@pytest.mark.parametrize(
    ("job", "seconds", "results", "failure"),
    [
        (Job("ends well", zip, (["a"], [1.5])), 600, {"a": 1.5}, None),
        (Job("crashes", os._exit, (3,)), 600, {}, "status 3"),
        (Job("hangs", time.sleep, (600,)), 0.2, {}, OUT_OF_TIME),
        (Job("comes too late", zip, (["a"], [1.5])), 0, {}, OUT_OF_TIME),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_job_that_crashes_or_hangs_is_reported(job, seconds, results, failure, tmp_path):
    [outcome] = run_jobs([job], tmp_path, deadline=time.monotonic() + seconds)
    assert outcome.results == results
    assert failure in outcome.failure if failure else outcome.failure is None


def test_jobs_are_spread_over_the_gpus_and_those_that_time_have_theirs_alone(tmp_path, monkeypatch):
    setup = Setup(gpus=["4", "5", "6"], precisions=[], scratch=tmp_path)
    assert setup.shared_lanes(5) == ["4", "5", "6", "4", "5"]
    assert (setup.own_lanes(12, width=1), setup.own_lanes(12, width=2)) == (["4", "5", "6"], ["4,5"])
    busy, all_started = set(), threading.Barrier(3, timeout=60)

    def run(job, gpus, logs, deadline):
        assert gpus not in busy
        busy.add(gpus)
        all_started.wait()
        busy.remove(gpus)
        return gpus

    monkeypatch.setattr(jobs, "_run", run)
    assert sorted(run_jobs([Job("any", print)] * 6, tmp_path, 0, setup.own_lanes(12, width=1))) == sorted("456456")


@pytest.mark.parametrize(
    ("backend", "comparison", "fault"),
    [
        ("triton", Comparison(0, 1, speedup=3), None),
        ("triton", Comparison(0, 1, speedup=0.5), None),
        ("triton", Comparison(2, 1, speedup=3), "disagreed"),
        ("triton", None, "Replay was not tried"),
        ("torch", Comparison(0, 1, speedup=3), "Triton back end did not run"),
    ],
)
def test_every_verdict_is_reported_and_a_run_that_fell_back_fails(backend, comparison, fault, caplog, monkeypatch):
    monkeypatch.delenv("CAS_BACKEND", raising=False)
    caplog.set_level("INFO")
    caplog.handler.setFormatter(logging.Formatter("%(asctime)s | %(levelname)s | %(name)s | %(message)s"))  # fairseq's
    logging.getLogger("cas_lstm_plugins.plugin.tasks.training").info("back end: %s", backend)
    if comparison:
        FastPath("replay", "the eager update").approved("a model", lambda: comparison)
    verdicts = caplog.messages
    logging.getLogger("cas_lstm_plugins.plugin.stopping").info("stopping early")
    assert correctness.verdicts_in(caplog.text) == verdicts
    with pytest.raises(RuntimeError, match=fault) if fault else contextlib.nullcontext():
        correctness.require_fast_paths(caplog.text)
