"""Evaluated runs in groups, checked to be comparable, and summed up."""

import os
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cas_lstm_plugins.analysis import comparison
from cas_lstm_plugins.corpora.manifest import Manifest, partial_in, read_manifest
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.pipeline import run_folder
from cas_lstm_plugins.pipeline.experiments.evaluations import Record

Summary = dict[str, Any]
_FEWEST_SEEDS = 3


@dataclass(frozen=True)
class Result:
    path: Path
    manifest: Manifest
    record: Record
    updates: int
    tokens_per_second: float | None

    @classmethod
    def of(cls, run: Path, record: Record) -> "Result":
        events = run_folder.read_metrics(run)
        speeds = [
            own["tokens_per_second"] for own in events if own["event"] == "train" and own.get("tokens_per_second")
        ]
        updates = max((event["updates"] for event in events), default=0)
        return cls(run, read_manifest(run, "run"), record, updates, statistics.median(speeds) if speeds else None)

    @property
    def seed(self) -> int:
        return int(self.manifest["flags"].get("--seed", [1])[0])

    @property
    def hardware(self) -> str:
        return self.manifest["starts"][-1].get("hardware", "unknown hardware")


def settings_of(run: Manifest) -> dict[str, Any]:
    """All but its seed."""
    return run["flags"] | {"--seed": None, "--arch": run["arch"]}


def group_name(paths: Sequence[Path]) -> str:
    """What their paths have in common."""
    return str(paths[0]) if len(paths) == 1 else f"{os.path.commonprefix(paths)}*"  # noqa: RUF071 (as in run-*)


Groups = Mapping[str, Sequence[Result]]  # the first is the baseline


def _check(first: Result, other: Result) -> None:
    both, (ours, theirs) = f"{first.path} and {other.path}", (first.record, other.record)
    if first.manifest["task"] != other.manifest["task"] or ours["text"] != theirs["text"]:
        raise UserError(f"{both} were evaluated on different test data. Evaluate both on one data folder, with --data.")
    if ours["checkpoint"] != theirs["checkpoint"] or ours["method"] != theirs["method"]:
        raise UserError(f"{both} were evaluated with different options. Repeat `casctl evaluate --save` on both.")
    counted = ("unit", "tokens", "unknown") if "perplexity" in ours["figures"] else ("signature",)
    for key in counted:
        if (one := ours["figures"].get(key)) != (two := theirs["figures"].get(key)):
            raise UserError(
                f"{both} differ in their {key} ({one} and {two}), and so do not compare. Preprocess both alike."
            )


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def summarise(groups: Groups, metric: str) -> list[Summary]:
    """For each group its figures, and for all but the first, their difference from that."""
    first, *others = everything = [result for results in groups.values() for result in results]
    for other in others:
        _check(first, other)
    if len({result.path.resolve() for result in everything}) < len(everything):
        raise UserError("A run is named twice, which would make its figure look surer than it is. Name each once.")
    summaries: list[Summary] = []
    for name, results in groups.items():
        values = [comparison.value_of(result.record["figures"], metric) for result in results]
        summary: Summary = {
            "name": name,
            "parameters": round(statistics.fmean(result.manifest["parameters"] for result in results)),
            "updates": round(statistics.fmean(result.updates for result in results)),
            "tokens_per_second": _mean([result.tokens_per_second for result in results]),
            "runs": [{"path": str(own.path), "seed": own.seed} for own in results],
            "values": values,
        }
        summary |= comparison.describe(values, metric)
        summaries.append(summary | (comparison.difference(values, summaries[0]["values"]) if summaries else {}))
    return summaries


def cautions(groups: Groups) -> Iterator[str]:
    """What a reader must know before trusting the figures."""
    everything = [result for results in groups.values() for result in results]
    if partial := partial_in(own for result in everything for own in (result.manifest, result.record)):
        yield f"PARTIAL DATA ({'; '.join(partial)}). These figures do not compare with published ones."
    if (fewest := min(map(len, groups.values()))) < _FEWEST_SEEDS:
        yield f"Too few seeds: {fewest} cannot show how much runs vary. Train at least {_FEWEST_SEEDS} of each model."
    for name, results in groups.items():
        if len({result.seed for result in results}) < len(results):
            yield f"Some runs of {name} share a seed, so they are not independent."
        if any(settings_of(result.manifest) != settings_of(results[0].manifest) for result in results):
            yield f"The runs of {name} differ in more than their seed."
    if len(updates := {result.updates for result in everything}) > 1:
        yield f"The runs did not train equally long: from {min(updates):,} to {max(updates):,} updates."
    if len({result.manifest["data"]["sha256"] for result in everything}) > 1:
        yield "The runs were trained on different data folders."
    if len({result.record["figures"].get("state_across_lines") for result in everything}) > 1:
        yield "Only some of the models carry state from line to line; `casctl evaluate --each-line` evens that out."
    if len(hardware := sorted({result.hardware for result in everything})) > 1:
        yield f"The speeds are from different hardware: {'; '.join(hardware)}."


def bootstraps(ours: Sequence[Result], theirs: Sequence[Result]) -> list[dict[str, Any]]:
    """For translation, a test of each run against the one in the same place."""
    from cas_lstm_plugins.analysis.translation_metrics import paired_bootstrap

    tests = []
    for one, other in zip(ours, theirs, strict=False):
        texts = (one.record["translations"], other.record["translations"], one.record["references"])
        test = paired_bootstrap(*texts, one.record["figures"]["signature"])
        tests.append({"run": str(one.path), "against": str(other.path)} | test)
    return tests
