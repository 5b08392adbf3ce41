#!/usr/bin/env bash
# MultiNLI: the CAS-LSTM paper's four encoders, and a plain LSTM
#
# The split valid is the matched dev set. The models "lstm" and "cas" are the paper's best row, 2 layers in both
# directions. `small` has only those two, narrower, on 100,000 pairs and with no GloVe.
# As in the paper, training reads only the first 55 tokens of each sentence.
#
# Hardware: `paper` is 25 runs of 10 epochs, one to a GPU of 8 GB. GloVe is a 2 GB download, and 6 GB on disk.
#
# Departures: the paper reports the hidden test sets of version 0.9, and this the dev sets of 1.0, of which the matched
# one also picks the checkpoint. The paper has no LSTM trained alike. Our NLTK tokenizer has an untrained sentence
# splitter.
set -euo pipefail
# shellcheck source=recipes/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"
start "$@"

cut=(--train-length 55)
models=("${CLASSIFIERS[@]}")
case $scale in
  smoke) training=(--arch cas_classifier_tiny --max-updates 20) ;;
  small) training=(--arch cas_classifier_mnli "${SMALL_PAIR_MODEL[@]}" "${cut[@]}") ;;
  paper)
    training=(--arch cas_classifier_mnli -- "${cut[@]}")
    models+=(
      --model "cas-2=--directions 1 --head-layers 1 --embed-dropout 0.1 --head-dropout 0.1 --l2-penalty 0.0025"
      --model "cas-3=--num-layers 3 --directions 1 --embed-dropout 0.1 --head-dropout 0.15 --l2-penalty 0.0025"
      --model "cas-3-bi=--num-layers 3"
    )
    ;;
esac

if wanted multinli; then
  fetch multinli 100000
  labelled_data multinli --train "$text/multinli/train.jsonl" --valid "$text/multinli/valid.jsonl" \
    --split "mismatched=$text/multinli/mismatched.jsonl"
  sweep multinli multinli "${models[@]}" "${training[@]}"
  for split in valid mismatched; do evaluate multinli "$split"; done
fi

finish
