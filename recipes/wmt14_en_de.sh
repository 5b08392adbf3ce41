#!/usr/bin/env bash
# WMT14 English to German: an LSTM encoder against a CAS-LSTM encoder
#
# The split valid is newstest2013, and test is the full newstest2014.
#
# Hardware: `paper` is meant for 8 GPUs and 120 GB of disk; each run takes all GPUs for up to 30 epochs of 4.5M pairs.
# `small` downloads 1.7 GB too, and keeps the first 100,000 pairs.
#
# Departures: the CAS-LSTM paper has no WMT experiment, so this one is ours and has no published figure.
set -euo pipefail
# shellcheck source=recipes/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"
start "$@"

case $scale in
  smoke) training=(--arch cas_lstm_tiny --max-updates 20) ;;
  small) training=(--arch cas_lstm_small --max-updates 4000 --patience 0) ;;
  paper) training=(--arch cas_lstm_wmt_en_de) jobs=${jobs:-1} ;;
esac

if wanted wmt14; then
  fetch wmt14 100000
  prepare wmt14 translation --vocab-size "$(by_scale 500 8000 32000)" \
    --train "$text"/wmt14/train.{en,de} --valid "$text"/wmt14/valid.{en,de} --test "$text"/wmt14/test.{en,de}
  sweep wmt14 wmt14 --model "lstm=--encoder-cell lstm" --model cas-encoder "${training[@]}" -- --decoder-cell lstm
  for split in valid test; do evaluate wmt14 "$split" --beam "$(by_scale 1 5 5)"; done
fi

finish
