#!/usr/bin/env bash
# IWSLT14 German to English: the CAS-LSTM paper's translation table
#
# Tokenised BLEU is the paper's measure. BLEU is sacreBLEU's, on detokenised text with case ignored.
#
# Hardware: `paper` is 24 runs of an 8M model on 160,000 pairs, one to a GPU of any size.
#
# Departures: the paper gives no optimiser, rate, batch or duration, so those are ours, and its width of 247 is taken
# to be that of the recurrent layers. Tokens are sacremoses's, and the 10,000 subwords are SentencePiece's BPE.
set -euo pipefail
# shellcheck source=recipes/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"
start "$@"

models=(--model "lstm=--encoder-cell lstm --decoder-cell lstm" --model cas)
case $scale in
  smoke) training=(--arch cas_lstm_tiny --max-updates 20 --search "dropout=0.1,0.2" --trials 2) ;;
  small) training=(--arch cas_lstm_small --max-updates 4000 --patience 0) ;;
  paper)
    training=(--arch cas_lstm_iwslt_de_en --search "dropout=0.1,0.2,0.3" --trials 3)
    models+=(--model "cas-247=--encoder-hidden-size 247 --decoder-hidden-size 247")
    ;;
esac

if wanted iwslt14; then
  fetch iwslt14
  prepare iwslt14 translation --protocol iwslt14 --vocab-size "$(by_scale 500 10000 10000)" \
    --train "$text"/iwslt14/train.{de,en} --test "$text"/iwslt14/test.{de,en}
  sweep iwslt14 iwslt14 "${models[@]}" "${training[@]}"
  evaluate iwslt14 test --beam "$(by_scale 2 10 10)"
fi

finish
