"""Two groups of runs against each other."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cas_lstm_plugins.experiments import evaluations, results
from cas_lstm_plugins.inference.evaluation import EvalConfig
from cas_lstm_plugins.processes import Announce
from cas_lstm_plugins.storage.sweep_folder import runs_in


def _result(run: Path, evaluation: EvalConfig | str, announce: Announce) -> results.Result:
    if isinstance(evaluation, str):
        return results.saved_result(run, evaluation)
    return results.Result(run, evaluations.evaluate(run, evaluations.SCRATCH, evaluation, "best", announce))


def _group_names(theirs: Sequence[Path], ours: Sequence[Path]) -> tuple[str, str]:
    names = results.group_name(theirs), results.group_name(ours)
    are_telling = names[0] != names[1] and "*" not in names
    return names if are_telling else ("against", "runs")


def compare(
    ours: Sequence[Path], theirs: Sequence[Path], evaluation: EvalConfig | str, metric: str | None, announce: Announce
) -> dict[str, Any]:
    """What `casctl compare --json` prints. `evaluation` says how to evaluate the runs, or names one that they hold."""
    their_runs = [run for path in theirs for run in runs_in(path)]
    our_runs = [run for path in ours for run in runs_in(path)]
    baseline = [_result(run, evaluation, announce) for run in their_runs]
    candidate = [_result(run, evaluation, announce) for run in our_runs]
    groups = dict(zip(_group_names(theirs, ours), (baseline, candidate), strict=True))
    metric = metric or candidate[0].metrics.main()
    summaries = results.summarise(groups, metric)
    return {
        "metric": metric,
        "split": candidate[0].metrics.split,
        "groups": summaries,
        "difference": summaries[1]["difference"],
        "confidence_interval": summaries[1]["confidence_interval"],
        "bootstrap": results.paired_tests(candidate, baseline, metric),
        "notes": list(results.cautions(groups)),
    }
