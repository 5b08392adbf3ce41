"""Two groups of runs against each other."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from cas_lstm_plugins.analysis import comparison
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.pipeline.experiments import evaluations, results
from cas_lstm_plugins.pipeline.experiments.sweep_folder import runs_in
from cas_lstm_plugins.pipeline.measuring import Method


def saved_result(run: Path, name: str) -> results.Result:
    if not (record := evaluations.read(run, name)):
        raise UserError(
            f"{run} has no evaluation '{name}', or has trained since. Make it with `casctl evaluate --save {name}`."
        )
    return results.Result.of(run, record)


def compare(
    ours: Sequence[Path],
    theirs: Sequence[Path],
    method: Method | str,
    metric: str | None,
    announce: Callable[[str], None],
) -> dict[str, Any]:
    """`method` is how to evaluate the runs, or the name of an evaluation that they hold."""

    def result(run: Path) -> results.Result:
        if isinstance(method, str):
            return saved_result(run, method)
        return results.Result.of(run, evaluations.evaluate(run, evaluations.SCRATCH, method, "best", announce))

    runs = [[run for path in paths for run in runs_in(path)] for paths in (theirs, ours)]
    names = [results.group_name(theirs), results.group_name(ours)]
    names = names if len({*names, "*"}) == 3 else ["against", "runs"]
    groups = {name: [result(run) for run in own] for name, own in zip(names, runs, strict=True)}
    before, after = groups.values()
    figures = after[0].record["figures"]
    metric = metric or comparison.main_metric(figures)
    summaries = results.summarise(groups, metric)
    return {
        "metric": metric,
        "split": figures["split"],
        "groups": summaries,
        **{key: summaries[1][key] for key in ("difference", "confidence_interval")},
        "bootstrap": results.bootstraps(after, before) if metric == "bleu" else [],
        "notes": list(results.cautions(groups)),
    }
