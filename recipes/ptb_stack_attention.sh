#!/usr/bin/env bash
# The Penn Treebank: a transformer against stack attention, with speed
#
# The paper's text is made from the licensed trees. If you hold them, give --mirror the folder that has wsj/02 to
# wsj/24. Otherwise this uses Mikolov's text, whose perplexities cannot be compared with the paper's.
#
# Hardware: `paper` is 75 runs of 10M parameters, one to a GPU of any size.
#
# Departures: batches are of 150 to 512 tokens, not 128 to 512, so that the longest sentence fits. They are formed once,
# and validation is every 1,000 updates and each epoch. The paper's figure is that of the best of 20 restarts, which is
# the chosen trial here. Speed is in tokens, and depends on the batch that each model's trials chose.
set -euo pipefail
# shellcheck source=recipes/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"
start "$@"

case $scale in
  smoke) training=(--arch stack_transformer_lm_tiny --max-updates 20) ;;
  small)
    training=(--arch stack_transformer_lm_ptb --max-updates 4000 --patience 0 -- --init-range 0 --lr 0.0005
      --warmup-updates 300)
    ;;
  paper)
    training=(--arch stack_transformer_lm_ptb --search lr=log:1e-6:1e-4 --search max-tokens=int:150:512 --trials 20)
    ;;
esac

if [[ -n $mirror && -d $mirror/wsj/02 ]]; then name=ptb-dyer; else name=ptb-mikolov; fi
if wanted "$name"; then
  if [[ $name == ptb-dyer ]]; then
    fetch wsj
    data=ptb-dyer
    prepare "$data" lm --protocol dyer \
      --train "$text/wsj/train.mrg" --valid "$text/wsj/valid.mrg" --test "$text/wsj/test.mrg"
  else
    stream_data ptb word
    data=ptb-word
  fi
  sweep "$name" "$data" "${TRANSFORMERS[@]}" "${training[@]}"
  for split in valid test; do evaluate "$name" "$split"; done
fi

finish
