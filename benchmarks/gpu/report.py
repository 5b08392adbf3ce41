"""The check's results as Markdown."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tabulate import tabulate

from benchmarks import cells
from benchmarks.gpu import speed
from benchmarks.gpu.jobs import Outcome
from cas_lstm_plugins.architectures import ARCHITECTURES

_MISSING = "not measured"


@dataclass(frozen=True, kw_only=True)
class Goal:
    work: str
    against: str
    measured: float  # NaN if a job did not get that far
    at_most: float
    unit: str = ""


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return tabulate(rows, header, tablefmt="github", disable_numparse=True)


def goals(seconds: Mapping[str, float], precisions: Sequence[str]) -> Iterator[Goal]:
    """The goals for an H100, from what the functions in `speed` yielded."""

    def ratio(name: str) -> float:
        return seconds.get(name, math.nan) / seconds.get(speed.baseline_of(name), math.nan)

    for kind, _, _, shape, _ in cells.CASES:
        for precision in precisions:
            name = speed.cell_name(kind, shape, precision)
            yield Goal(work=name, against="`torch.nn.LSTM`", measured=ratio(name), at_most=cells.GPU_TARGET)
    for arch in speed.AGAINST_LSTM:
        yield Goal(work=f"An update of `{arch}`", against="fairseq's `lstm`", measured=ratio(arch), at_most=0.5)
    for arch in speed.AGAINST_NO_STACK:
        yield Goal(work=f"An update of `{arch}`", against="`--stack none`", measured=ratio(arch), at_most=1.25)

    architecture = ARCHITECTURES[speed.WHOLE_RUN]
    validations = architecture.updates // int(architecture.preset["validate_interval_updates"])
    total = architecture.updates * seconds.get(speed.WHOLE_RUN, math.nan)
    total += validations * seconds.get(speed.validation_of(speed.WHOLE_RUN), math.nan)
    work = f"`{speed.WHOLE_RUN}`, extrapolated to {architecture.updates:,} updates and {validations:,} validations"
    yield Goal(work=work, against="", measured=total / 3600, at_most=1, unit=" h")


def goals_table(seconds: Mapping[str, float], precisions: Sequence[str], judged: bool) -> str:
    """`judged` adds whether each goal is met, which means nothing at small sizes."""
    rows = []
    for goal in goals(seconds, precisions):
        known = not math.isnan(goal.measured)
        measured = f"{goal.measured:.2f}{goal.unit}" if known else _MISSING
        verdict = "yes" if goal.measured <= goal.at_most else "**no**"
        rows.append([goal.work, goal.against, measured, f"{goal.at_most:g}{goal.unit}", verdict * (judged and known)])
    return _table(["Work", "Against", "Measured", "At most", "Met"], rows)


def updates_table(seconds: Mapping[str, float]) -> str:
    def milliseconds(name: str, otherwise: str) -> str:
        return f"{1e3 * seconds[name]:,.1f} ms" if name in seconds else otherwise

    rows = [
        [f"`{arch}`", milliseconds(arch, _MISSING), milliseconds(speed.baseline_of(arch), "")]
        for arch in sorted(arch for archs in speed.PAPER_MODELS.values() for arch in archs)
    ]
    return _table(["Architecture", "An update", "Its baseline's"], rows)


def verdicts_table(outcomes: Sequence[Outcome]) -> str:
    """What each job logged about its back end, and about each fast path that it tried."""
    rows = [
        [outcome.name, verdict.replace("|", r"\|")]
        for outcome in outcomes
        for verdict in outcome.results.get("verdicts", [])
    ]
    return _table(["Check", "Verdict"], rows)


def outcomes_table(outcomes: Sequence[Outcome]) -> str:
    rows = []
    for outcome in outcomes:
        result = f"**{outcome.failure}**" if outcome.failure else "passed"
        notes = " ".join(outcome.results.get("notes", [])).replace("|", r"\|")
        rows.append([outcome.name, result, f"{outcome.seconds:.0f} s", notes])
    return _table(["Check", "Result", "Time", "Notes"], rows)
