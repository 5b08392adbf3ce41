#!/usr/bin/env bash
# Europarl German to English: a transformer against stack attention, at three widths
#
# Training is on the paper's filtered sample of 100,000 pairs. The split valid is newstest2016, and test newstest2017.
#
# Hardware: `paper` is 90 runs of at most 25M parameters, one to a GPU of any size. The download is 700 MB.
#
# Departures: a subword that is frequent in either language is kept for both, and the softmax covers both. Validation
# is every 800 updates and each epoch. Label smoothing and beam search are fairseq's. The paper's figure is that of the
# best of 5 restarts, which is the chosen trial here.
set -euo pipefail
# shellcheck source=recipes/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"
start "$@"

case $scale in
  smoke) widths=(tiny) training=(--max-updates 20) smoke_lines=50 ;; # an untrained model's translations are long
  small)
    widths=(160)
    training=(--max-updates 3000 --patience 0 -- --init-range 0 --lr 0.0015 --warmup-updates 300 --max-tokens 1024)
    ;;
  paper) widths=(160 240 360) training=(--search lr=log:1e-5:1e-3 --trials 5) ;;
esac

for width in "${widths[@]}"; do
  wanted "europarl-$width" || continue
  fetch europarl
  prepare europarl translation --protocol europarl --train-size "$(by_scale 15 30000 100000)" \
    --train "$text"/europarl/train.{de,en} --valid "$text"/europarl/valid.{de,en} --test "$text"/europarl/test.{de,en}
  arch=stack_transformer_$(by_scale "" europarl_ europarl_)$width
  sweep "europarl-$width" europarl --arch "$arch" "${TRANSFORMERS[@]}" "${training[@]}"
  for split in valid test; do evaluate "europarl-$width" "$split" --beam "$(by_scale 1 4 4)"; done
done

finish
