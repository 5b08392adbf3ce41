#!/usr/bin/env bash
# Quora's question pairs: the CAS-LSTM paper's two encoders, and a plain LSTM
#
# `paper` needs the split of Wang et al.; `casctl download quora-bimpm` says what to put in --mirror. The other scales
# split Quora's own file, and have only "lstm" and "cas", which read in both directions. `small` has no GloVe.
# As in the paper, training reads only the first 25 tokens of each sentence.
#
# Hardware: `paper` is 15 runs of 10 epochs, one to a GPU of 8 GB. GloVe is a 2 GB download, and 6 GB on disk.
#
# Departures: the paper has no LSTM trained alike.
set -euo pipefail
# shellcheck source=recipes/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"
start "$@"

cut=(--train-length 25)
models=("${CLASSIFIERS[@]}")
case $scale in
  smoke) training=(--arch cas_classifier_tiny --max-updates 20) held_out=(--test-size 0.1) ;;
  small)
    training=(--arch cas_classifier_quora "${SMALL_PAIR_MODEL[@]}" "${cut[@]}")
    held_out=(--valid-size 5000 --test-size 10000)
    ;;
  paper)
    training=(--arch cas_classifier_quora -- "${cut[@]}")
    models+=(--model "cas-2=--directions 1 --embed-dropout 0.1 --head-dropout 0.1")
    ;;
esac

if wanted quora; then
  if [[ $scale == paper ]]; then
    fetch quora-bimpm
    from=$text/quora-bimpm
    labelled_data quora --train "$from/train.tsv" --valid "$from/valid.tsv" --test "$from/test.tsv" --tokenizer spaces
  else
    fetch quora
    labelled_data quora --train "$text/quora/train.tsv" --min-count 3 "${held_out[@]}"
  fi
  sweep quora quora "${models[@]}" "${training[@]}"
  evaluate quora test
fi

finish
