"""Checks that everything is right on this machine's GPUs, measures its speed, and prints a report in Markdown.

Without a GPU it runs on the CPU, at small sizes. It exits with 1 if a part fails or runs out of time; a missed goal is
only reported.
"""

import argparse
import importlib.util
import itertools
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.gpu import corpora, correctness, report, speed
from benchmarks.gpu.jobs import Job, Outcome, run_jobs
from benchmarks.timing import machine
from cas_lstm_plugins import devices
from cas_lstm_plugins.environment import versions
from cas_lstm_plugins.training.config import AUTO

PARTS = ("operators", "models", "speed")
_SHARE_FOR_CORRECTNESS = 0.6  # of the time, if speed is to be measured after it
_MOST_JOBS = 12  # each has a context on the GPU, of about half a gigabyte


@dataclass(frozen=True, kw_only=True)
class Setup:
    gpus: list[str]  # as CUDA_VISIBLE_DEVICES names them
    precisions: list[str]
    scratch: Path

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"

    @property
    def small_data(self) -> Path:
        return self.scratch / "small"

    @property
    def timing_data(self) -> Path:
        return self.scratch / "paper" if self.gpus else self.small_data

    def shared_lanes(self, jobs: int) -> list[str]:
        """For so many jobs at once, spread over the GPUs."""
        return list(itertools.islice(itertools.cycle(self.gpus or [""]), jobs))

    def own_lanes(self, jobs: int, width: int) -> list[str]:
        """For up to so many jobs at once, each with `width` GPUs to itself."""
        lanes = [",".join(self.gpus[first : first + width]) for first in range(0, len(self.gpus) - width + 1, width)]
        return lanes[:jobs] or [""] * jobs


def _precisions(gpus: devices.GPUs) -> list[str]:
    if not gpus.usable:
        return ["fp32", "bf16"]
    return ["fp32", "tf32", "bf16", "fp16"] if devices.has_tf32_and_bf16(gpus) else ["fp32", "fp16"]


def _operator_jobs(setup: Setup) -> list[Job]:
    if not setup.gpus:  # the small cases, and none that would need Triton's slow interpreter
        arguments = (*map(str, correctness.operator_test_files()), "-m", "short", "-k", "not triton")
        return [Job("operators, short cases", correctness.run_tests, arguments)]
    return [
        Job(path.name, correctness.run_tests, (str(path), "--device", "cuda"))
        for path in correctness.operator_test_files()
    ]


def _model_jobs(setup: Setup, processes: int) -> list[Job]:
    jobs = []
    for precision in setup.precisions:
        for model in correctness.MODELS:
            name = f"{model.arch}, {precision}" + (", two GPUs" if processes == 2 else "")
            run = setup.scratch / f"{model.arch}-{precision}-{processes}"
            arguments = (model, setup.small_data / model.corpus, run, precision, processes, bool(setup.gpus))
            jobs.append(Job(name, correctness.check_model, arguments))
    return jobs


def _paper_data_jobs(setup: Setup) -> list[Job]:
    return [Job(f"data like {name}", corpora.prepare, ([name], setup.timing_data, False)) for name in corpora.CORPORA]


def _speed_jobs(setup: Setup, precision: str) -> list[Job]:
    small = not setup.gpus
    jobs = [Job("timing cells", speed.with_verdicts, (speed.time_cells, setup.device, setup.precisions, small))]
    for name, archs in speed.PAPER_MODELS.items():
        arguments = (speed.time_updates, setup.timing_data / name, archs, precision, small)
        jobs.append(Job(f"timing on {name}", speed.with_verdicts, arguments))
    return jobs


def _run_parts(setup: Setup, args: argparse.Namespace) -> tuple[list[Outcome], list[Outcome]]:
    """The outcomes of the checks, which run side by side, and of the timings, which run one at a time."""
    started = time.monotonic()
    deadline = started + 60 * args.minutes
    timing = "speed" in args.only
    checks_deadline = started + 60 * args.minutes * (_SHARE_FOR_CORRECTNESS if timing else 1)

    print(f"Checking; the logs go to {args.logs}", file=sys.stderr)
    small_data = Job("small data", corpora.prepare, (corpora.CORPORA, setup.small_data, True))
    checks = run_jobs([small_data], args.logs, checks_deadline)
    jobs = _paper_data_jobs(setup) if timing and setup.gpus else []
    jobs += _operator_jobs(setup) if "operators" in args.only else []
    checks += run_jobs(jobs, args.logs, checks_deadline, setup.shared_lanes(args.jobs))
    if "models" in args.only:  # a trainer times each fast path before it uses it, and so needs its GPUs to itself
        for processes in (1, 2) if len(setup.gpus) > 1 else (1,):
            lanes = setup.own_lanes(args.jobs, processes)
            checks += run_jobs(_model_jobs(setup, processes), args.logs, checks_deadline, lanes)
    if not timing:
        return checks, []
    print("Timing", file=sys.stderr)
    return checks, run_jobs(_speed_jobs(setup, args.precision or AUTO), args.logs, deadline, setup.own_lanes(1, 1))


def _print_report(setup: Setup, precision: str, checks: list[Outcome], timings: list[Outcome]) -> None:
    print(f"# {machine(bool(setup.gpus))}\n")
    print(", ".join(f"{name} {version}" for name, version in versions().items()) + "\n")
    print(f"## Checks\n\n{report.outcomes_table(checks + timings)}")
    print(f"\n## Back ends and fast paths\n\n{report.verdicts_table(checks + timings)}")
    if not timings:
        return
    seconds = {name: value for outcome in timings for name, value in outcome.results.items()}
    print(f"\n## Goals for an H100\n\nUpdates are in {precision}, on random text.", end=" ")
    print("Ratios are of times." if setup.gpus else "On a CPU every model is shrunk, so these figures mean nothing.")
    print(f"\n{report.goals_table(seconds, setup.precisions, judged=bool(setup.gpus))}")
    print(f"\n## The papers' models\n\n{report.updates_table(seconds)}")


def _parser(precisions: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("recipes/gpu_check.sh", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="the parts to run")
    parser.add_argument("--minutes", type=float, default=90, help="end whatever still runs by then (default: 90)")
    parser.add_argument("--jobs", type=int, help="the most checks at once (default: one for each core, up to 12)")
    parser.add_argument("--precision", choices=precisions, help="check this one alone (default: all that the card has)")
    parser.add_argument("--logs", type=Path, default=correctness.ROOT / "runs/gpu-check", help="a folder for the logs")
    return parser


def main() -> int:
    gpus = devices.usable_gpus()
    precisions = _precisions(gpus)
    parser = _parser(precisions)
    parser.set_defaults(jobs=min(torch.get_num_threads(), _MOST_JOBS))
    args = parser.parse_args()
    if args.jobs < 1 or not args.minutes > 0:
        parser.error("--jobs and --minutes must be above 0.")
    if "operators" in args.only and not all(map(importlib.util.find_spec, ("pytest", "hypothesis"))):
        parser.error("The operators' tests need pytest and hypothesis. Install them, or add --only models speed.")

    checked = [args.precision] if args.precision else precisions
    with tempfile.TemporaryDirectory() as scratch:
        setup = Setup(gpus=gpus.visible_names(), precisions=checked, scratch=Path(scratch))
        checks, timings = _run_parts(setup, args)
    _print_report(setup, args.precision or "the precision of the recipes", checks, timings)
    return int(any(outcome.failure for outcome in checks + timings))


if __name__ == "__main__":
    sys.exit(main())
