#!/usr/bin/env bash
# CAS-LSTM on SNLI: does its gain grow with depth, and how much does lambda matter?
#
# `small` is narrower, on 100,000 pairs and with no GloVe.
# As in the paper, training reads only the first 35 tokens of each sentence.
#
# Hardware: `paper` is 70 runs of 10 epochs, one to a GPU of 8 GB. GloVe is a 2 GB download, and 6 GB on disk.
#
# Departures: the lambdas are the paper's ablation, with the peephole of its equation and not of its code. The sweep
# over depth is ours, and every depth has the settings of the paper's 3 layers.
set -euo pipefail
# shellcheck source=recipes/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"
start "$@"

cut=(--train-length 35)
case $scale in
  smoke) depths=(3) lambdas=(0.5 trainable peephole) training=(--arch cas_classifier_tiny --max-updates 20) ;;
  small)
    depths=(2 4) lambdas=(0.5 0.25 0.75)
    training=(--arch cas_classifier_snli "${SMALL_PAIR_MODEL[@]}" "${cut[@]}")
    ;;
  paper)
    depths=(2 3 4 5) lambdas=(0.5 0.25 0.75 trainable none peephole)
    training=(--arch cas_classifier_snli -- "${cut[@]}")
    ;;
esac

# experiment NAME MODELS...
experiment() {
  wanted "$1" || return 0
  fetch snli 100000
  labelled_data snli --train "$text/snli/train.jsonl" --valid "$text/snli/valid.jsonl" --test "$text/snli/test.jsonl"
  sweep "$1" snli "${@:2}" "${training[@]}"
  evaluate "$1" test
}

for depth in "${depths[@]}"; do
  experiment "depth-$depth" --model "lstm=--cell lstm --num-layers $depth" --model "cas=--num-layers $depth"
done

models=()
for lambda in "${lambdas[@]}"; do models+=(--model "lambda-$lambda=--cas-lambda $lambda"); done
experiment lambda "${models[@]}"

finish
