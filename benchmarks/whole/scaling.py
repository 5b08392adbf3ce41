"""Time and peak memory of preprocess and translate on the usual input and on ten times as much.

Exits 1 if either takes over 11 times as long, or if translate's memory grows by over a tenth.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.timing import machine


def measure(*words: object) -> tuple[float, float]:
    """Seconds and peak megabytes of one casctl command."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "casctl", *map(str, words)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"casctl {words[0]} failed")
    return time.perf_counter() - start, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="the folder from `casctl download multi30k`")
    parser.add_argument("model", type=Path, help="a model trained on it")
    args = parser.parse_args()
    results: dict[str, list[tuple[float, float]]] = {"preprocess": [], "translate": []}
    for times in (1, 10):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            for side in ("de", "en"):
                (folder / f"train.{side}").write_bytes((args.text / f"train.{side}").read_bytes() * times)
            sentences = (args.text / "train.de").read_bytes().splitlines(keepends=True)
            (folder / "input").write_bytes(b"".join(sentences[: 2000 * times]))
            train = ("--train", folder / "train.de", folder / "train.en")
            valid = ("--valid", args.text / "valid.de", args.text / "valid.en")
            results["preprocess"].append(measure("preprocess", "translation", *train, *valid, "--out", folder / "data"))
            results["translate"].append(measure("translate", args.model, "--input", folder / "input"))

    print(f"{machine()}\n\n| Command | Usual input | Ten times | Time ratio |\n|---|---|---|---|")
    for command, (usual, large) in results.items():
        cells = " | ".join(f"{seconds:.1f} s, {megabytes:,.0f} MB" for seconds, megabytes in (usual, large))
        print(f"| {command} | {cells} | {large[0] / usual[0]:.1f} |")
    too_slow = any(large[0] > 11 * usual[0] for usual, large in results.values())
    return int(too_slow or results["translate"][1][1] > 1.1 * results["translate"][0][1])


if __name__ == "__main__":
    sys.exit(main())
