"""An update of stack_rnn_lm_cfl against one of stack_transformer_lm_cfl. Exits 1 if the RNN is the slower.

It also times the RNS-RNN against the same LSTM with vectors of one number.
The models go through fairseq's trainer in one process, and take each batch in turn.
"""

import argparse
import itertools
import sys
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.timing import machine
from benchmarks.whole.trainers import build_trainer, train_in_turn, training_words
from cas_lstm_plugins.ops.stack import KINDS

TARGET = 1.0


def trainers_for(data: Path, stack: str) -> dict[str, Any]:
    def trainer(arch: str) -> Any:
        return build_trainer(training_words(data, arch, "--stack", stack))

    stepwise = trainer("stack_rnn_lm_cfl")
    stepwise.get_model().decoder.actions.register_forward_hook(lambda *unused: None)  # a hook rules out the fused loop
    return {
        "transformer": trainer("stack_transformer_lm_cfl"),
        "stepwise": stepwise,
        "fused": trainer("stack_rnn_lm_cfl"),
    }


def small_trainers(data: Path) -> dict[str, Any]:
    near_copy = training_words(data, "stack_rnn_lm_cfl", "--hidden-size", "20", "--stack-value-dim", "1")
    return {
        "RNS-RNN": build_trainer(training_words(data, "stack_rnn_lm_rns")),
        "With vectors": build_trainer(near_copy),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="from `casctl preprocess cfl`")
    parser.add_argument("--batches", type=int, default=100, help="how many of the shuffled epoch to time")
    parser.add_argument("--threads", type=int, default=1, help="with one, the times are CPU time")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    clock = time.process_time if args.threads == 1 and not torch.cuda.is_available() else time.perf_counter
    rows = []
    missed = False
    for stack in KINDS:
        trainers = trainers_for(args.data, stack)
        batches = list(itertools.islice(trainers["fused"].get_train_iterator(1).next_epoch_itr(), args.batches))
        seconds = train_in_turn(trainers, batches, clock)
        times = " | ".join(f"{1e3 * total / len(batches):.1f} ms" for total in seconds.values())
        ratio = seconds["fused"] / seconds["transformer"]
        rows.append(f"| {stack} | {times} | {ratio:.2f} | {TARGET} |")
        missed |= ratio > TARGET
    print(f"{machine()}\n\n| --stack | Transformer | RNN, a step at a time | RNN, fused | Ratio | Target |")
    print(f"{'|---' * 6}|", *rows, sep="\n")
    print("\n| LSTM of 20 | An update |\n|---|---|")
    for name, total in train_in_turn(small_trainers(args.data), batches, clock).items():
        print(f"| {name} | {1e3 * total / len(batches):.1f} ms |")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
