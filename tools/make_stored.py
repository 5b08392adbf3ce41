"""Makes stored/release-NAME.tar.xz and .json, once: folders of every kind, and the output that they gave.

Run it with that release's `casctl` on the PATH, and the release's name as its argument.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.helpers.own_files import write_own_files

PAIRS = "translation --train train.de train.en --valid valid.de valid.en --vocab-size 420"
NARROW = " ".join(f"--{side}-{size} 12" for side in ("encoder", "decoder") for size in ("embed-dim", "hidden-size"))
GRAMMAR = "S -> 'a' S 'b' [0.6] | 'c' [0.4]\n"
SCORE_PAIRS = "score {} --input valid.de --reference valid.en"
# Each family's preprocessing, architecture and flags, and the command whose output is recorded.
FAMILIES = {
    "cas-lstm": (PAIRS, "cas_lstm_tiny", NARROW, "translate {} --input valid.de --nbest 2"),
    "protocol": (f"{PAIRS} --protocol iwslt14", "cas_lstm_tiny", f"{NARROW} --encoder-cell lstm", SCORE_PAIRS),
    "stack-translation": (
        PAIRS,
        "stack_transformer_tiny",
        "--embed-dim 12 --ffn-dim 12 --stack-value-dim 4",
        "translate {} --input valid.de --nbest 2",
    ),
    "stack-lm": (
        "lm --unit subword --vocab-size 150 --lowercase --split-punctuation --train train.en --valid valid.en",
        "stack_transformer_lm_tiny",
        "--embed-dim 12 --ffn-dim 12 --stack superposition --stack-depth 4 --stack-value-dim 4",
        "score {} --input valid.en --per-word",
    ),
    "stack-rnn": (
        "cfl grammar.txt --train-size 100 --valid-size 10 --test-size 2 --lengths 1 9 --test-lengths 1 9",
        "stack_rnn_lm_cfl",
        "--seed 2",
        "score {} --input strings.txt",
    ),
    "mogrifier": (
        "lm --unit char --train train.en --valid valid.en",
        "mogrifier_lm_tiny",
        "--hidden-size 12 --average-after 20",
        "score {} --input valid.en --continuous",
    ),
    "reverse-copy": (
        "reverse-copy --length 4 --vocab-size 6 --train-size 100 --valid-size 8 --test-size 8",
        "mogrifier_reverse_copy",
        "--hidden-size 12",
        "evaluate {} --data reverse-copy/data --split valid",
    ),
    "classifier": (
        "classification --train train.csv",
        "cas_classifier_tiny",
        "--hidden-size 6 --embed-dim 6 --head-size 6",
        "classify {} --input valid.en",
    ),
}
SWEEP = (
    "sweep mogrifier/data --out sweep --arch mogrifier_lm_tiny --model lstm=--mogrifier-rounds=0 --model mogrifier "
    "--seeds 1 --jobs 1 --max-updates 4 -- --hidden-size 8"
)


def casctl(words):
    return subprocess.run(["casctl", *words.split()], stdout=subprocess.PIPE, text=True, check=True).stdout


def tidy_up(run):
    """No release reads these, and they name the machine."""
    shutil.rmtree(run / "tensorboard")
    for path in (run / "train.log", *run.glob("checkpoint*[0-9].pt")):
        path.unlink()


def make(family, preprocess, arch, flags, command):
    Path(family).mkdir()
    casctl(f"preprocess {preprocess} --out {family}/data")
    casctl(f"train {family}/data --arch {arch} --out {family}/run --max-updates 40 --patience 0 -- {flags}")
    casctl(f"export {family}/run --out {family}/export")
    tidy_up(Path(family, "run"))
    recorded = {"arch": arch, "command": command, "output": casctl(command.format(f"{family}/run"))}
    return recorded | {"figures": json.loads(casctl(f"evaluate {family}/run --json"))}


def make_sweep():
    casctl(SWEEP)
    casctl("report sweep")
    for run in Path("sweep").glob("*/seed-*"):
        tidy_up(run)


def main():
    [release] = sys.argv[1:]
    stem = Path(__file__).resolve().parents[1] / "tests/stored" / f"release-{release}"
    record = Path(f"{stem}.json")
    if record.exists():
        sys.exit(f"{record} exists, and must stay as it is.")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_own_files(Path(), {"train": 200, "valid": 4}, "train.csv", 200)
        Path("grammar.txt").write_text(GRAMMAR, encoding="utf-8")
        Path("strings.txt").write_text("acb\naacbb\n", encoding="utf-8")
        recorded = {family: make(family, *settings) for family, settings in FAMILIES.items()}
        make_sweep()
        with tarfile.open(f"{stem}.tar.xz", "w:xz") as archive:
            for name in ("valid.de", "valid.en", "strings.txt", "sweep", *FAMILIES):
                archive.add(name)
    record.write_text(json.dumps(recorded, indent=2) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
