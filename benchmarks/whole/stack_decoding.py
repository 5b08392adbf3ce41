"""Beam-4 decoding with stack_transformer_europarl_240, each stack against `--stack none`. Exits 1 on a missed target.

The models are untrained, and every hypothesis of a batch is held to the length of the batch's longest reference.
"""

import argparse
import functools
import sys
from pathlib import Path

import torch

from benchmarks.timing import machine, median_seconds
from benchmarks.whole.trainers import build_trainer, training_words
from cas_lstm_plugins.ops.stack import KINDS

ARCH = "stack_transformer_europarl_240"
BEAM, TARGET = 4, 1.3


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder from `casctl preprocess translation`")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--batches", type=int, default=6, help="spread over the lengths of the validation set")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    trainers = {stack: build_trainer(training_words(args.data, ARCH, "--stack", stack)) for stack in ("none", *KINDS)}
    from fairseq.sequence_generator import SequenceGenerator

    task = trainers["none"].task
    task.load_dataset("valid")
    pairs = task.dataset("valid")
    order = torch.tensor(pairs.tgt_sizes.tolist()).argsort(stable=True).split(args.batch_size)
    totals, lengths = torch.zeros(len(trainers)), []
    for n in range(args.batches):
        batch = pairs.collater([pairs[row] for row in order[(2 * n + 1) * len(order) // (2 * args.batches)].tolist()])
        lengths.append(length := batch["target"].size(1) - 1)
        batch, works = trainers["none"]._prepare_sample(batch)[0], []  # on the models' device
        for models in ([trainer.get_model()] for trainer in trainers.values()):
            generator = SequenceGenerator(models, task.target_dictionary, BEAM, max_len_b=length, min_len=length)
            works.append(functools.partial(generator.generate, models, batch))
        totals += torch.tensor(median_seconds(works, repeats=3, warmup=int(n == 0)))

    print(f"{machine()}; output lengths {lengths}\n\n| --stack | Time | Ratio | Target |\n{'|---' * 4}|")
    for stack, seconds in zip(trainers, totals, strict=True):
        print(f"| {stack} | {seconds:.1f} s | {seconds / totals[0]:.2f} | {TARGET} |")
    return int(totals.max() > TARGET * totals[0])


if __name__ == "__main__":
    sys.exit(main())
