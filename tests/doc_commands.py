"""Runs every shell and Python block of the manual, in reading order, in one folder of generated text.

Too slow for the test suite. Run it with the package installed; it exits with 1 if any block fails.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from own_files import write_own_files

ROOT = Path(__file__).resolve().parent.parent
# These make folders that later pages use.
FIRST = ["README", "translation", "language-modelling", "classification", "experiments"]
TOO_LONG = ["results"]  # its commands' options are only parsed
# The lines of those that the manual speaks of as the reader's own.
FILES = {"train": 100, "valid": 4, "test": 4, "new": 20, "new-valid": 4, "news": 3, "big": 4}
FILES |= dict.fromkeys(("other", "lines", "story", "prompts"), 2)
BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# Each of these is applied to every command, in turn.
SHORTER = [
    (r" --max-(minutes|updates|epoch) \d+", ""),
    (r"^casctl (train|sweep) \S+", r"\g<0> --max-updates 2"),
    (r"^fairseq-train .*", r"\g<0> --max-update 2"),
    (r"^fairseq-generate .*", r"\g<0> --max-len-b 10"),
    (r"^fairseq-interactive .*", r"\g<0> --max-len-b 10 < news.de"),
    (r"^(casctl sweep .*)--seeds \d+(.*)--trials \d+", r"\1--seeds 1\2--trials 1"),
    (r"^casctl download \S+", r"\g<0> --stand-in --head 12"),
    (r"^casctl preprocess (cfl \S+|reverse-copy)", r"\g<0> --train-size 20 --valid-size 10 --test-size 1"),
    (r"--arch mogrifier_reverse_copy.*", r"\g<0> -- --parameter-budget 0.2M"),
    (r"--mc-dropout \d+", "--mc-dropout 2"),
    (r"--dynamic\b(?!-)", "--dynamic --dynamic-batches 1 --dynamic-lr 1e-6"),
    (r"--average \d+", "--average 1"),
    (r"--device cuda:\S+", "--device cpu"),
    (r"^casctl .*--out ([\w-]+).*", r"rm -rf \1; \g<0>"),
    # What needs a cluster, a GPU, an install or hours.
    (r"^sbatch .*(recipes/train.sbatch) ", r"test -f $ROOT/\1; casctl train "),
    (r"casctl train .*cas_lstm_wmt_en_de.*", r"\g<0> --dry-run"),
    (r"^recipes/quickstart.sh.*", r"$ROOT/\g<0> --help"),
    (r"^recipes/.*", r"$ROOT/\g<0> --dry-run"),
    (r"^(tests/run.sh|\.ci/run).*", r"test -x $ROOT/\1"),
    (r"^python (-m benchmarks|tests/).*", r"(cd $ROOT; \g<0> --help)"),
    (r"^pip install .*", r"python -m \g<0> --help"),
    (r"^tensorboard --logdir", "test -d"),
]
PARSED_ONLY = [
    (r"^(casctl .*?)( -- .*)?$", r"\1 --help"),
    (r"^recipes/.*", r"mkdir -p mirror; $ROOT/\g<0> --dry-run"),
]


def script(block, rules):
    commands = [re.sub(r"\s+#.*", "", line) for line in re.sub(r"\\\n\s*", "", block).splitlines()]
    for pattern, replacement in rules:
        commands = [re.sub(pattern, replacement, command) for command in commands]
    return "\n".join(commands)


def programs(page):
    """A page's Python blocks make one program, which runs last."""
    blocks = BLOCK.findall(page.read_text(encoding="utf-8"))
    rules = PARSED_ONLY if page.stem in TOO_LONG else SHORTER
    yield from (["bash", "-euxo", "pipefail", "-c", script(block, rules)] for kind, block in blocks if kind == "sh")
    if code := "\n".join(block for kind, block in blocks if kind == "python"):
        yield [sys.executable, "-c", code]


def main():
    pages = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    pages.sort(key=lambda page: FIRST.index(page.stem) if page.stem in FIRST else len(FIRST))
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        write_own_files(Path(folder), FILES, "reviews.csv", 100)
        for page in pages:
            print(page.relative_to(ROOT), flush=True)
            for program in programs(page):
                environment = os.environ | {"ROOT": str(ROOT)}
                done = subprocess.run(program, cwd=folder, env=environment, input="", capture_output=True, text=True)
                if done.returncode:
                    failed = True
                    print(f"FAILED:\n{program[-1]}\n\n{done.stdout[-2000:]}{done.stderr[-4000:]}", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
