"""cas_classifier_small against scikit-learn's TF-IDF of words and bigrams with logistic regression.

Exits 1 if ours is less accurate, or if its training takes more than 30 CPU seconds. Ours holds out a tenth of the rows
for validation. The baseline chooses its penalty by cross-validation, and then learns from all rows.
"""

import argparse
import csv
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean

from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from benchmarks.timing import machine
from benchmarks.whole.time_to_quality import CHECKOUT, casctl

MOST_SECONDS = 30


def columns(path: Path) -> tuple[list[str], list[str]]:
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return [row["text"] for row in rows], [row["label"] for row in rows]


def baseline(train: Path, test: Path) -> tuple[float, float]:
    """Its accuracy, and its CPU seconds of training."""
    search = GridSearchCV(LogisticRegression(max_iter=1000), {"C": [1, 10, 100]}, cv=3)
    start = time.process_time()
    model = make_pipeline(TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True), search).fit(*columns(train))
    seconds = time.process_time() - start
    return 100 * model.score(*columns(test)), seconds


def ours(data: Path, run: Path, seed: int) -> tuple[float, float]:
    """The same, with the start-up of `casctl train`."""
    start = sum(os.times()[2:4])
    casctl(CHECKOUT, "train", data, "--arch", "cas_classifier_small", "--out", run, "--seed", seed)
    seconds = sum(os.times()[2:4]) - start
    return json.loads(casctl(CHECKOUT, "evaluate", run, "--json"))["accuracy"], seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("train", "test"):
        parser.add_argument(name, type=lambda path: Path(path).resolve(), help="a CSV with columns text and label")
    parser.add_argument("--seeds", type=int, default=2)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "data")
        casctl(CHECKOUT, "preprocess", "classification", "--train", args.train, "--test", args.test, "--out", data)
        runs = [ours(data, Path(folder, f"run-{seed}"), seed) for seed in range(1, args.seeds + 1)]
    accuracies, seconds = zip(*runs, strict=True)
    to_beat, baseline_seconds = baseline(args.train, args.test)
    print(f"{machine()}\n\n| Model | Accuracy | CPU seconds |\n|---|---|---|")
    print(f"| cas_classifier_small | {', '.join(f'{each:.2f}' for each in accuracies)} | {mean(seconds):.0f} |")
    print(f"| TF-IDF | {to_beat:.2f} | {baseline_seconds:.1f} |")
    return int(mean(accuracies) < to_beat or mean(seconds) > MOST_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
