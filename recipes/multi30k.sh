#!/usr/bin/env bash
# Multi30k German to English: LSTM against CAS-LSTM
#
# Both models have one parameter budget and the same search for their rate, and train until they stop improving.
#
# Hardware: `small` takes about three hours of one core. `paper` has twelve times the parameters, and wants a GPU.
#
# Departures: no paper has this experiment. The settings that are not searched for were chosen with the CAS-LSTM.
set -euo pipefail
# shellcheck source=recipes/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"
start "$@"

case $scale in
  smoke) training=(--arch cas_lstm_tiny --max-updates 20) ;;
  small)
    training=(--arch cas_lstm_tiny --max-epochs 40 --search lr=log:4e-3:2e-2 --trials 3 --trial-updates 1100
      -- --parameter-budget 540k --max-tokens 1600 "${UNTIL_CONVERGED[@]}")
    ;;
  paper)
    training=(--arch cas_lstm_small --search lr=log:1e-3:1e-2 --search dropout=uniform:0.1:0.5 --trials 10
      -- --parameter-budget 6.5M)
    ;;
esac

if wanted multi30k; then
  fetch multi30k
  prepare multi30k translation --vocab-size "$(by_scale 500 4000 8000)" \
    --train "$text"/multi30k/train.{de,en} --valid "$text"/multi30k/valid.{de,en} --test "$text"/multi30k/test.{de,en}
  sweep multi30k multi30k --model "lstm=--encoder-cell lstm --decoder-cell lstm" --model cas "${training[@]}"
  evaluate multi30k test
fi

finish
