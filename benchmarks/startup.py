"""How long casctl takes to start, against a bare `import torch`. Exits 1 if a target is missed."""

import argparse
import functools
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu import corpora
from benchmarks.timing import machine, median_seconds

TRANSLATE_TARGET = 1.5
SWEEP_TARGET = 4.0


def run_python(*words: object, text: str = "") -> None:
    subprocess.run([sys.executable, *map(str, words)], input=text, text=True, check=True, stdout=subprocess.DEVNULL)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.startup", description=__doc__)
    parser.add_argument("model", type=Path, help="a translation model from `casctl export`")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        corpora.prepare(["wmt"], folder, small=False)
        sweep = ["sweep", folder / "wmt", "--arch", "cas_lstm_wmt_en_de", "--out", folder / "sweep", "--seeds", 2]
        sweep += ["--model", "lstm=--encoder-cell lstm --decoder-cell lstm", "--model", "cas", "--dry-run"]
        works = [
            functools.partial(run_python, "-c", "import torch"),
            functools.partial(run_python, "-m", "casctl", "translate", args.model, text="Der Hund schläft.\n"),
            functools.partial(run_python, "-m", "casctl", *sweep),
        ]
        bare, translating, sweeping = median_seconds(works, args.repeats, warmup=1)

    rows = [
        ("One sentence through `casctl translate`", translating, TRANSLATE_TARGET),
        ("`casctl sweep --dry-run` at WMT size, 2 models of 2 seeds", sweeping, SWEEP_TARGET),
    ]
    print(f"\n{machine()}\n\n| Command | Time | Ratio | Target |\n|---|---|---|---|")
    print(f"| `import torch` | {bare:.1f} s | | |")
    for name, seconds, target in rows:
        print(f"| {name} | {seconds:.1f} s | {seconds / bare:.2f} | {target} |")
    return int(any(seconds > target * bare for _, seconds, target in rows))


if __name__ == "__main__":
    sys.exit(main())
