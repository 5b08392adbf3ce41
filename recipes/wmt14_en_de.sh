#!/usr/bin/env bash
# WMT14 English to German: an LSTM encoder against a CAS-LSTM encoder, and a transformer against stack attention
#
# The recurrent models are the sweep wmt14, and the transformers wmt14-transformer. Both have the same data, batches
# and limits. The split valid is newstest2013, and test is the full newstest2014. results.md scores each run's best
# checkpoint. The mean of its last five is exported into averaged/, with its scores beside it as JSON; where that mean
# is worse on validation, the export is the best checkpoint. `paper` trains in bf16 if the GPUs have it.
#
# Hardware: `paper` is meant for 8 GPUs and 320 GB of disk; each of its 25 runs takes all GPUs for up to 30 epochs of
# 4.5M pairs. `small` downloads 1.7 GB too, and keeps the first 100,000 pairs.
#
# Cost of one run at `paper`, by arithmetic and not by measurement: about 130,000 updates, if it does not stop early.
# A recurrent model (147M or 160M parameters) needs about 4e18 operations and 17 GB, and a transformer (60M) 1.5e18 and
# 7 GB, besides its stack's work. If each of 8 GPUs sustained 50 TFLOP/s, that would be 2.5 to 2.7 hours, and 1 hour.
# Launches and waits can make it several times as long. --estimate times your own machine.
#
# Departures: neither paper has a WMT experiment, so these are ours and have no published figure. The transformers have
# the usual base size, 6+6 layers of 512, and so fewer parameters than the recurrent models. Nothing is tuned.
set -euo pipefail
# shellcheck source=recipes/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"
start "$@"

case $scale in
  smoke)
    recurrent=(--arch cas_lstm_tiny --max-updates 20)
    transformer=(--arch stack_transformer_tiny --max-updates 20)
    ;;
  small)
    recurrent=(--arch cas_lstm_small --max-updates 4000 --patience 0)
    transformer=(--arch stack_transformer_small --max-updates 4000 --patience 0)
    ;;
  paper)
    jobs=${jobs:-1}
    recurrent=(--arch cas_lstm_wmt_en_de)
    transformer=(--arch stack_transformer_base)
    ;;
esac

AVERAGED=5 # checkpoints
saving=(--save-interval-updates "$(by_scale 4 250 2000)" --keep-interval-updates "$AVERAGED")
beam=$(by_scale 1 5 5)

# experiment NAME "MODEL..." ARGUMENTS...: the arguments end with fairseq's flags.
experiment() {
  local model seed
  wanted "$1" || return 0
  fetch wmt14 100000
  prepare wmt14 translation --vocab-size "$(by_scale 500 8000 32000)" \
    --train "$text"/wmt14/train.{en,de} --valid "$text"/wmt14/valid.{en,de} --test "$text"/wmt14/test.{en,de}
  sweep "$1" wmt14 "${@:3}" "${saving[@]}"
  for split in valid test; do evaluate "$1" "$split" --beam "$beam"; done
  for model in $2; do
    for ((seed = 1; seed <= seeds; seed++)); do
      # A seed that diverged may have too few checkpoints, which must not cost the others their report.
      average "$1/$model/seed-$seed" wmt14 "$AVERAGED" "$beam" || say "$1/$model/seed-$seed has no averaged scores."
    done
  done
}

experiment wmt14 "lstm cas-encoder" --model "lstm=--encoder-cell lstm" --model cas-encoder "${recurrent[@]}" \
  -- --decoder-cell lstm
experiment wmt14-transformer "tf tf-sup tf-nd" "${TRANSFORMERS[@]}" "${transformer[@]}" --

finish
