#!/usr/bin/env bash
# The Stanford Sentiment Treebank, binary and five-way: the CAS-LSTM paper's two encoders, and a plain LSTM
#
# The models "lstm" and "cas" read in both directions. `small` has only those two, 150 wide and with no GloVe.
#
# Hardware: `paper` is 30 runs of 50 epochs, one to a GPU of 8 GB. GloVe is a 2 GB download, and 6 GB on disk.
#
# Departures: the paper has no LSTM trained alike, and does not say how long a plateau lasts before the rate is halved.
# Our NLTK tokenizer has an untrained sentence splitter.
set -euo pipefail
# shellcheck source=recipes/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"
start "$@"

for name in sst2 sst5; do
  wanted "$name" || continue
  models=("${CLASSIFIERS[@]}") labels=()
  case $scale in
    smoke) training=(--arch cas_classifier_tiny --max-updates 20) ;;
    small) training=(--arch "cas_classifier_$name" --max-updates 1000 -- --hidden-size 150) ;;
    paper) training=(--arch "cas_classifier_$name") ;;
  esac
  if [[ $name == sst2 ]]; then labels=(--binary); fi
  case $scale-$name in
    paper-sst2) models+=(--model "cas-2=--directions 1 --hidden-size 300 --l2-penalty 0.01") ;;
    paper-sst5) models+=(--model "cas-2=--directions 1 --embed-dropout 0.4 --head-dropout 0.4") ;;
  esac
  fetch sst
  labelled_data "$name" "${labels[@]}" \
    --train "$text/sst/train.txt" --valid "$text/sst/valid.txt" --test "$text/sst/test.txt"
  sweep "$name" "$name" "${models[@]}" "${training[@]}"
  evaluate "$name" test
done

finish
