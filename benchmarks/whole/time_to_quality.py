"""A small preset's test score, against that of an older checkout which is given twice the time. Exits 1 if it is worse.

Each run has one thread. It stops at the first limit, is evaluated, and goes on to the next.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import mean

from benchmarks.timing import machine

CHECKOUT = Path(__file__).parents[2]


def casctl(checkout: Path, *words: object) -> str:
    """Runs that checkout's command on one thread, and returns its output."""
    environment = os.environ | {"PYTHONPATH": f"{checkout}{os.pathsep}{checkout / 'cli'}", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "casctl", *map(str, words)]
    with tempfile.TemporaryDirectory() as elsewhere:  # the working folder would come first on the path
        return subprocess.run(
            command, env=environment, cwd=elsewhere, check=True, stdout=subprocess.PIPE, text=True
        ).stdout


def scores(checkout: Path, data: Path, arch: str, seed: int, limits: Sequence[float]) -> Iterator[dict[str, float]]:
    with tempfile.TemporaryDirectory() as run:
        for minutes in limits:
            casctl(checkout, "train", data, "--arch", arch, "--out", run, "--seed", seed, "--max-minutes", minutes)
            yield json.loads(casctl(checkout, "evaluate", run, "--json"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="with a test split, and preprocessed by the older checkout")
    parser.add_argument("arch")
    parser.add_argument("--before", type=Path, required=True, help="a checkout of 675b1d9")
    parser.add_argument("--minutes", type=float, nargs="+", default=[2, 10], help="our limits, in rising order")
    parser.add_argument("--seeds", type=int, default=2)
    args = parser.parse_args()
    results = [
        [list(scores(checkout, args.data.resolve(), args.arch, seed, limits)) for seed in range(1, args.seeds + 1)]
        for checkout, limits in ((CHECKOUT, args.minutes), (args.before.resolve(), [2 * each for each in args.minutes]))
    ]
    metric, sign = ("bleu", 1) if "bleu" in results[0][0][0] else ("perplexity", -1)
    print(f"{machine()}\n\n| Minutes | Test {metric}, by seed | Before, in twice the time |\n|---|---|---|")
    missed = False
    for place, minutes in enumerate(args.minutes):
        ours, theirs = ([by_limit[place][metric] for by_limit in by_seed] for by_seed in results)
        print(f"| {minutes:g} |", *(", ".join(f"{x:.2f}" for x in by_seed) + " |" for by_seed in (ours, theirs)))
        missed |= sign * mean(ours) < sign * mean(theirs)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
