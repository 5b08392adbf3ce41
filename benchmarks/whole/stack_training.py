"""Training stack_transformer_lm_ptb with each stack against `--stack none`. Exits 1 if a target is missed.

For time, the three go through fairseq's trainer in one process and take each batch in turn. For memory, each trains
in a process of its own on the first of those batches and on the longest sentences; the figure is that process's peak.
"""

import argparse
import itertools
import multiprocessing
import re
import sys
from pathlib import Path
from typing import Any

import torch

from benchmarks.timing import machine
from benchmarks.whole.trainers import build_trainer, train_in_turn, training_words
from cas_lstm_plugins.ops.stack import KINDS

ARCH = "stack_transformer_lm_ptb"
TIME, MEMORY = 1.10, 1.25


def trainer_for(data: Path, stack: str) -> Any:
    return build_trainer(training_words(data, ARCH, "--stack", stack))


def peak_megabytes(data: Path, stack: str, threads: int) -> float:
    torch.set_num_threads(threads)
    trainer = trainer_for(data, stack)
    batches = list(trainer.get_train_iterator(1).next_epoch_itr())
    longest = sorted(batches, key=lambda batch: batch["target"].size(1))[-10:]
    train_in_turn({stack: trainer}, batches[:40] + longest)
    if trainer.cuda:
        return torch.cuda.max_memory_allocated() / 1e6
    # Unlike getrusage, this starts afresh in a new process.
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1e3


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the Penn Treebank, from `casctl preprocess lm`")
    parser.add_argument("--batches", type=int, default=300, help="how many of the shuffled epoch to time")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    trainers = {stack: trainer_for(args.data, stack) for stack in ("none", *KINDS)}
    batches = list(itertools.islice(trainers["none"].get_train_iterator(1).next_epoch_itr(), args.batches))
    seconds, megabytes = train_in_turn(trainers, batches), {}
    for stack in trainers:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            megabytes[stack] = pool.apply(peak_megabytes, (args.data, stack, args.threads))
            pool.close()
            pool.join()

    sentences = sum(batch["nsentences"] for batch in batches)
    print(f"{machine()}\n\n| --stack | Sentences/s | Time ratio | Peak memory | Ratio |\n{'|---' * 5}|")
    for stack in trainers:
        speed = f"{sentences / seconds[stack]:.0f} | {seconds[stack] / seconds['none']:.2f}"
        print(f"| {stack} | {speed} | {megabytes[stack]:,.0f} MB | {megabytes[stack] / megabytes['none']:.2f} |")
    print(f"\nTargets: time {TIME:.2f}, memory {MEMORY}")
    return int(max(seconds.values()) > TIME * seconds["none"] or max(megabytes.values()) > MEMORY * megabytes["none"])


if __name__ == "__main__":
    sys.exit(main())
