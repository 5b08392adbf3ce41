"""A training epoch of cas_lstm_small against fairseq's own LSTM of the same sizes. Exits 1 if ours is slower.

Both go through fairseq's trainer in one process, with the same preset, and take each batch in turn.
"""

import argparse
import sys
from pathlib import Path

import torch

from benchmarks.timing import machine
from benchmarks.whole.trainers import build_trainer, stock_lstm_words, train_in_turn, training_words

ARCH = "cas_lstm_small"
# Both models do the same arithmetic.
PLAIN = "--criterion label_smoothed_cross_entropy --output-init plain --dropout-epochs 0 --average-after 0"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="Multi30k, from `casctl preprocess translation`")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    words = training_words(args.data, ARCH, *PLAIN.split())
    trainers = {"fairseq's lstm": build_trainer(stock_lstm_words(words)), ARCH: build_trainer(words)}
    batches = list(trainers[ARCH].get_train_iterator(1).next_epoch_itr())
    seconds = train_in_turn(trainers, batches)
    tokens = sum(batch["ntokens"] for batch in batches)
    print(f"{machine()}\n\n| Model | Parameters | Epoch | Target tokens/s |\n|---|---|---|---|")
    for name, trainer in trainers.items():
        size = sum(parameter.numel() for parameter in trainer.get_model().parameters())
        print(f"| {name} | {size / 1e6:.1f}M | {seconds[name]:.0f} s | {tokens / seconds[name]:,.0f} |")
    theirs, ours = seconds.values()
    print(f"\nRatio {ours / theirs:.2f}, target 1.0")
    return int(ours > theirs)


if __name__ == "__main__":
    sys.exit(main())
