#!/usr/bin/env bash
# Multi30k: LSTM against CAS-LSTM, and a published transformer
#
# In the sweep multi30k, German to English, both models have one parameter budget and the same search for their rate,
# and train until they stop improving. The other two sweeps are English to German, on lower-cased, tokenised text, with
# 2.6M parameters. published-en-de is the text-only transformer of Wu, Kong, Bi, Li and Kao (2021), with their
# training. presets-en-de has our models with the small presets' training, for at most 30 epochs. `small` leaves out
# both.
#
# Hardware: `small` takes about three hours of one core. At `paper` the sweep multi30k has twelve times the parameters,
# and wants a GPU. The other two take two to four hours of one core for each seed.
#
# Departures: no paper has the sweep multi30k, whose settings that are not searched for were chosen with the CAS-LSTM.
# For English to German the subwords are SentencePiece's BPE, and the transformer normalises before each sublayer.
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

transformer="--encoder-layers 4 --decoder-layers 4 --ffn-dim 256"
published=(--max-updates "$(by_scale 12 8000 8000)" --patience 10 -- --optimizer cas_adam --lr 0.005 --weight-decay 0
  --lr-scheduler inverse_sqrt --warmup-updates 2000 --clip-norm 0 --max-tokens 4096 --update-freq 2 --min-gain 0
  --dropout 0.3 --keep-last-epochs 10 --average-after 0 "${PLAIN_TRAINING[@]}")

english_to_german() {
  smoke_lines=40 # a model that has learnt nothing decodes slowly
  fetch multi30k-tok
  local from=$text/multi30k-tok
  prepare multi30k-tok translation --vocab-size "$(by_scale 500 10000 10000)" --bleu-tokenizer none --max-ratio 0 \
    --train "$from"/train.{en,de} --valid "$from"/valid.{en,de} --test "$from"/test.{en,de}
}

if [[ $scale != small ]] && wanted published-en-de; then
  english_to_german
  sweep published-en-de multi30k-tok --arch stack_transformer_small --model "tf=$transformer --stack none" \
    "${published[@]}"
  evaluate published-en-de test
  for ((seed = 1; seed <= seeds; seed++)); do
    average "published-en-de/tf/seed-$seed" multi30k-tok "$(by_scale 2 10 10)" 5 --even-if-worse
  done
fi

if [[ $scale != small ]] && wanted presets-en-de; then
  english_to_german
  recurrent="--arch cas_lstm_small --parameter-budget 2.6M"
  sweep presets-en-de multi30k-tok --arch stack_transformer_small --max-epochs "$(by_scale 1 30 30)" \
    --model "lstm=$recurrent --encoder-cell lstm --decoder-cell lstm" --model "cas=$recurrent" \
    --model "tf-nd=$transformer --dropout 0.3 --weight-decay 0.1" # as the recurrent models have
  for split in valid test; do evaluate presets-en-de "$split"; done
fi

finish
