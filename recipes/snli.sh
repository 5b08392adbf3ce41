#!/usr/bin/env bash
# SNLI: the CAS-LSTM paper's four encoders, and a plain LSTM
#
# The models "lstm" and "cas" are the paper's best row, 3 layers in both directions. `small` has only those two,
# narrower, on 100,000 pairs and with no GloVe.
# As in the paper, training reads only the first 35 tokens of each sentence.
#
# Hardware: `paper` is 25 runs of 10 epochs, one to a GPU of 8 GB. GloVe is a 2 GB download, and 6 GB on disk.
#
# Departures: the paper has no LSTM trained alike. Our NLTK tokenizer has an untrained sentence splitter.
set -euo pipefail
# shellcheck source=recipes/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"
start "$@"

cut=(--train-length 35)
models=("${CLASSIFIERS[@]}")
case $scale in
  smoke) training=(--arch cas_classifier_tiny --max-updates 20) ;;
  small) training=(--arch cas_classifier_snli "${SMALL_PAIR_MODEL[@]}" "${cut[@]}") ;;
  paper)
    training=(--arch cas_classifier_snli -- "${cut[@]}")
    models+=(
      --model "cas-2=--num-layers 2 --directions 1 --head-layers 1 --embed-dropout 0.1 --head-dropout 0.1"
      --model "cas-2-bi=--num-layers 2"
      --model "cas-3=--directions 1 --head-dropout 0.2"
    )
    ;;
esac

if wanted snli; then
  fetch snli 100000
  labelled_data snli --train "$text/snli/train.jsonl" --valid "$text/snli/valid.jsonl" --test "$text/snli/test.jsonl"
  sweep snli snli "${models[@]}" "${training[@]}"
  evaluate snli test
fi

finish
