"""Kills a training again and again, and checks every checkpoint that survives against an unbroken run's.

Too slow for the test suite. Run it with the package installed; it exits with 1 at the first difference.
"""

import argparse
import contextlib
import os
import random
import resource
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from torch.testing import assert_close

import cas_lstm_plugins
from cas_lstm_plugins.corpora import verb_final
from cas_lstm_plugins.families.lm.preprocess import LMOptions, preprocess_lm
from cas_lstm_plugins.models.weights import read_checkpoint
from cas_lstm_plugins.storage import run_folder

SAVE_EVERY = 10


def contents(path):
    checkpoint = read_checkpoint(path)
    task = run_folder.describe(path).task_state
    own = {key: task[key] for key in ("best", "validations_since_best", "average", "streams")}
    return checkpoint["model"], checkpoint["last_optimizer_state"]["state"], own, checkpoint["extra_state"]["best"]


def wait_for(condition, launcher, pause):
    while not condition():
        if launcher.poll() is not None:
            sys.exit(f"casctl ended too early, with status {launcher.returncode}: {launcher.stderr.read()}")
        time.sleep(pause)


def log_of(run):
    return (run / run_folder.LOG).read_text() if (run / run_folder.LOG).exists() else ""


def kill_once(start, run, moment, draw):
    """Returns whom it killed, and whether a checkpoint was being written."""
    epochs, leftovers, launcher = log_of(run).count("Start iterating"), set(run.glob("*.tmp")), start(run)
    if moment == "starting":
        time.sleep(draw.uniform(0, 10))
    else:
        wait_for(lambda: log_of(run).count("Start iterating") > epochs, launcher, 0.02)
        saves = log_of(run).count("Saved checkpoint") + draw.randrange(3)
        wait_for(lambda: log_of(run).count("Saved checkpoint") >= saves, launcher, 0.02)
    family = [psutil.Process(launcher.pid), *psutil.Process(launcher.pid).children(recursive=True)]
    victim = draw.randrange(len(family))
    if moment == "saving":
        name = draw.choice(["checkpoint_[0-9]*.tmp", "checkpoint_last*.tmp"])
        wait_for(lambda: set(run.glob(name)) - leftovers, launcher, 0.0002)
    elif moment == "training":
        time.sleep(draw.uniform(0, 0.5))
    writing = bool(set(run.glob("*.tmp")) - leftovers)
    family[victim].kill()
    if launcher.wait(60) == 0:
        sys.exit("casctl ended with status 0 after a kill.")
    with contextlib.suppress(psutil.NoSuchProcess):
        if any(own.status() != psutil.STATUS_ZOMBIE for own in psutil.wait_procs(family, timeout=5)[1]):
            sys.exit("A process was left behind.")
    return "casctl" if victim == 0 else "torchrun" if victim == 1 and len(family) > 2 else "a trainer", writing


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    cas_lstm_plugins.register()
    draw, updates = random.Random(args.seed), 4 * SAVE_EVERY * (args.kills + 1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        pairs = verb_final.sentence_pairs()
        for split, size in (("train", 1000), ("valid", 30)):
            (folder / split).write_text("".join(f"{next(pairs)[1]}\n" for _ in range(size)), encoding="utf-8")
        preprocess_lm({split: folder / split for split in ("train", "valid")}, folder / "data", LMOptions(unit="word"))

        def start(run, **options):
            words = ["train", folder / "data", "--arch", "mogrifier_lm_tiny", "--out", run, "--patience", 0]
            words += ["--max-updates", updates, "--processes", args.processes, "--", "--average-after", 5 * SAVE_EVERY]
            words += ["--average-patience", 0, "--save-interval-updates", SAVE_EVERY]
            words += ["--keep-interval-updates", -1, "--keep-last-epochs", -1] if run.name == "whole" else []
            options |= {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
            environment = os.environ | {"OMP_NUM_THREADS": "1"}
            return subprocess.Popen([sys.executable, "-m", "casctl", *map(str, words)], env=environment, **options)

        def check(label):
            for path in broken.glob("checkpoint*.pt"):
                assert_close(contents(path), contents(expected[run_folder.describe(path).updates]), atol=0, rtol=0)
            saved = run_folder.latest(broken)
            print(f"{label}: at update {saved.updates if saved else 0}, equal to the unbroken run", flush=True)

        whole, broken = folder / "whole", folder / "broken"
        if (launcher := start(whole)).communicate() and launcher.returncode:
            sys.exit(f"The unbroken run failed. {log_of(whole)[-2000:]}")
        expected = {saved.updates: saved.path for saved in run_folder.all_checkpoints(whole)}
        for kill in range(1, args.kills + 1):
            moment = "saving" if kill % 2 else draw.choice(["starting", "training", "training"])
            victim, writing = kill_once(start, broken, moment, draw)
            check(f"Kill {kill}, of {victim} while {'writing a checkpoint' if writing else moment}")

        most = (whole / "checkpoint_last.pt").stat().st_size // 2
        (broken / run_folder.LOG).write_text("")  # so that the limit meets a checkpoint first
        full = start(broken, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (most, most)))
        if "the disk is full" not in (message := full.communicate()[1]):
            sys.exit(f"A failed write was not reported: {message}")
        check("A full disk")

        epochs, last = log_of(broken).count("Start iterating"), start(broken)
        wait_for(lambda: log_of(broken).count("Start iterating") > epochs, last, 0.02)
        last.send_signal(signal.SIGSTOP)  # it keeps its lock, and cannot finish
        message = start(broken).communicate()[1]
        last.send_signal(signal.SIGCONT)
        if "Another `casctl train`" not in message:
            sys.exit(f"A second trainer was not refused: {message}")
        last.communicate()
        if last.returncode or run_folder.latest(broken).updates != updates:
            sys.exit("The run did not finish.")
        assert_close(*(contents(run / "checkpoint_best.pt") for run in (whole, broken)), atol=0, rtol=0)
        check("A second trainer, and the end")


if __name__ == "__main__":
    main()
