"""Runs the shell and Python blocks of the manual on generated text, with training cut to two updates.

Each page runs in a folder of its own, which starts with the reader's `FILES` and whichever of the `SHARED` folders the
page uses without making them. Run this with the package installed. It exits with 1 if any block fails.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.helpers.command_server import serving
from tests.helpers.own_files import write_own_files

ROOT = Path(__file__).resolve().parent.parent
BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES_AT_ONCE = 2
MAKING_SHARED = threading.Lock()

# What the manual speaks of as the reader's own: NAME.de, NAME.en and NAME.txt with so many lines, and reviews.csv.
FILES = {"train": 100, "valid": 4, "test": 4, "new": 20, "new-valid": 4, "news": 3, "big": 4}
FILES |= dict.fromkeys(("other", "lines", "story", "prompts"), 2)

# Folders that any page may take for granted, and the commands that make them once for all pages.
SHARED = {
    "text": "casctl download verb-final --out text",
    "data": "casctl preprocess translation --train train.{de,en} --valid valid.{de,en} --test test.{de,en} --out data",
    "run": "casctl train data --arch cas_lstm_small --out run",
    "lm-data": "casctl preprocess lm --train train.txt --valid valid.txt --test test.txt --out lm-data",
    "lm-run": "casctl train lm-data --arch mogrifier_lm_tiny --out lm-run",
    "cfl-data": "casctl preprocess cfl unmarked-reversal --out cfl-data",
    "cfl-run": "casctl train cfl-data --arch stack_transformer_lm_cfl --out cfl-run",
}

# Each of these substitutions is applied to every command, in turn.
SHORTER = [
    (r" --max-(minutes|updates|epochs?) \d+", ""),
    (r"^casctl (train|sweep) \S+", r"\g<0> --max-updates 2"),
    (r"^fairseq-train .*", r"\g<0> --max-update 2"),
    (r"^fairseq-generate .*", r"\g<0> --max-len-b 10"),
    (r"^fairseq-interactive .*", r"\g<0> --max-len-b 10 < news.de"),
    (r"^(casctl sweep .*)--seeds \d+(.*)--trials \d+", r"\1--seeds 1\2--trials 1"),
    (r"^casctl download \S+", r"\g<0> --stand-in --head 12"),
    (r"^casctl preprocess (cfl \S+|reverse-copy)", r"\g<0> --train-size 20 --valid-size 10 --test-size 1"),
    (r"--arch mogrifier_reverse_copy.*", r"\g<0> -- --parameter-budget 0.2M"),
    (r"^(head|tail) -n (\+?)500[01] ", r"\1 -n \g<2>6 "),
    (r"--tag bt", "--tag bt --max-ratio 0"),  # after two updates, a model writes lines of any length
    (r"--mc-dropout \d+", "--mc-dropout 2"),
    (r"--dynamic\b(?!-)", "--dynamic --dynamic-batches 1 --dynamic-lr 1e-6"),
    (r"--average \d+", "--average 1"),
    (r"--device cuda:\S+", "--device cpu"),
    (r"^casctl .*--out ([\w-]+).*", r"rm -rf \1; \g<0>"),
    # What needs a cluster, a GPU, an install or hours.
    (r"^sbatch .*(recipes/train.sbatch) ", r"test -f $ROOT/\1; casctl train "),
    (r"casctl train .*cas_lstm_wmt_en_de.*", r"\g<0> --dry-run"),
    (r"^recipes/(quickstart|gpu_check).sh.*", r"$ROOT/\g<0> --help"),
    (r"^recipes/.*", r"$ROOT/\g<0> --dry-run"),
    (r"^(tests/run.sh|\.ci/run).*", r"test -x $ROOT/\1"),
    (r"^python -m (benchmarks|tools).*", r"(cd $ROOT; \g<0> --help)"),
    (r"^(pip install|mkdocs|casctl doctor)\b.*", r"\g<0> --help"),
    (r"^tensorboard --logdir", "test -d"),
]
PARSED_ONLY = [
    (r"^(casctl .*?)( -- .*)?$", r"\1 --help"),
    (r"^head .*", "head --help"),  # its file has not been downloaded
    (r"^recipes/.*", r"mkdir -p mirror; $ROOT/\g<0> --dry-run"),
]
TOO_LONG = {"results.md", "context-free-results.md"}  # pages whose commands only have their options parsed


def shell_program(block, rules):
    commands = [re.sub(r"\s+#.*", "", line) for line in re.sub(r"\\\n\s*", "", block).splitlines()]
    for pattern, replacement in rules:
        commands = [re.sub(pattern, replacement, command) for command in commands]
    return ["bash", "-euxo", "pipefail", "-c", "\n".join(commands)]


def page_programs(page):
    """Each shell block is a program. The Python blocks make one more, which runs last."""
    blocks = BLOCK.findall(page.read_text(encoding="utf-8"))
    rules = PARSED_ONLY if page.name in TOO_LONG else SHORTER
    programs = [shell_program(block, rules) for language, block in blocks if language == "sh"]
    code = "\n".join(block for language, block in blocks if language == "python")
    code = re.sub(r"\bmax_(minutes|updates|epochs)=\d+", "max_updates=2", code)
    return [*programs, ["run-python", code]] if code else programs


def taken_for_granted(programs):
    """The shared folders that programs read before they have made them."""
    commands = [line for program in programs if program[0] == "bash" for line in program[-1].splitlines()]
    code = "\n".join(program[-1] for program in programs if program[0] != "bash")
    script = "\n".join(command for command in commands if "--help" not in command) + "\n" + code
    script = re.sub(r"#.*", "", script)
    for name in SHARED:
        first_use = re.search(rf'(rm -rf|out=)?[ "]{name}(?=[ /";]|$)', script, re.MULTILINE)
        if first_use and not first_use[1]:
            yield name


def run(program, folder):
    """Runs a program, and returns whether it succeeded. If it did not, its output is printed."""
    done = subprocess.run(program, cwd=folder, input="", capture_output=True, text=True)
    if done.returncode:
        print(f"FAILED:\n{program[-1]}\n\n{done.stdout[-2000:]}{done.stderr[-4000:]}", flush=True)
    return done.returncode == 0


def make_shared(name, shared):
    """Makes one of the shared folders, and those that it needs, unless it exists already."""
    if (shared / name).exists():
        return
    program = shell_program(SHARED[name], SHORTER)
    for needed in taken_for_granted([program]):
        make_shared(needed, shared)
    if not run(program, shared):
        sys.exit(1)


def run_page(page, shared, folder):
    start = time.monotonic()
    programs = page_programs(page)
    write_own_files(folder, FILES, "reviews.csv", 100)
    for name in taken_for_granted(programs):
        with MAKING_SHARED:
            make_shared(name, shared)
        shutil.copytree(shared / name, folder / name)
    results = [run(program, folder) for program in programs]
    print(f"{os.path.relpath(page)}: {time.monotonic() - start:.0f} s", flush=True)
    return all(results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pages", nargs="*", type=Path, help="Markdown files; by default the README and all of docs/")
    pages = parser.parse_args().pages or [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    with tempfile.TemporaryDirectory() as scratch:
        clients = Path(tempfile.mkdtemp(dir=scratch))
        shared = Path(tempfile.mkdtemp(dir=scratch))
        write_own_files(shared, FILES, "reviews.csv", 100)
        os.environ["PATH"] = os.pathsep.join([str(clients), str(Path(sys.executable).parent), os.environ["PATH"]])
        os.environ["ROOT"] = str(ROOT)
        os.environ["OMP_NUM_THREADS"] = "1"
        with serving(clients), ThreadPoolExecutor(PAGES_AT_ONCE) as pool:
            results = pool.map(lambda page: run_page(page, shared, Path(tempfile.mkdtemp(dir=scratch))), pages)
            failed = [page.name for page, succeeded in zip(pages, results, strict=True) if not succeeded]
    if failed:
        sys.exit(f"These pages have examples that fail: {', '.join(failed)}")


if __name__ == "__main__":
    main()
