#!/usr/bin/env bash
# Multi30k German to English: LSTM against CAS-LSTM
#
# Hardware: a laptop, or any GPU. `paper` trains the same models until they stop improving.
#
# Departures: no paper has this experiment. The preset was tuned for the CAS-LSTM, and the LSTM has fewer parameters.
set -euo pipefail
# shellcheck source=recipes/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"
start "$@"

case $scale in
  smoke) training=(--arch cas_lstm_tiny --max-updates 20) ;;
  small) training=(--arch cas_lstm_small --max-updates 1100 --patience 0) ;;
  paper) training=(--arch cas_lstm_small) ;;
esac

if wanted multi30k; then
  fetch multi30k
  prepare multi30k translation --vocab-size "$(by_scale 500 8000 8000)" \
    --train "$text"/multi30k/train.{de,en} --valid "$text"/multi30k/valid.{de,en} --test "$text"/multi30k/test.{de,en}
  sweep multi30k multi30k --model "lstm=--encoder-cell lstm --decoder-cell lstm" --model cas "${training[@]}"
  evaluate multi30k test
fi

finish
