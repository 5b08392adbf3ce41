#!/usr/bin/env bash
# WikiText-2: LSTM against Mogrifier
#
# Hardware: `paper` is 10 runs of 35M parameters for 200,000 updates, one to a GPU of 16 GB. Its evaluation runs on one
# GPU, and the 200 adapting passes of each run may take longer than its training.
#
# Departures: the models have the authors' tuned values, and are not tuned again. Dynamic evaluation's settings come
# from our own search on validation text.
set -euo pipefail
# shellcheck source=recipes/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"
start "$@"

methods=()
case $scale in
  smoke) training=(--arch mogrifier_lm_tiny --max-updates 20 -- --softmaxes 2) ;;
  small)
    training=(--arch mogrifier_lm_small --max-updates 4000 --patience 0 -- --parameter-budget 6M --embed-ratio 0.5)
    ;;
  paper) training=(--arch mogrifier_lm_wikitext2) methods=(--mc-dropout 200 --dynamic) ;;
esac

if wanted wikitext-2; then
  stream_data wikitext-2 word
  sweep wikitext-2 wikitext-2-word "${MOGRIFIERS[@]}" "${training[@]}"
  evaluate wikitext-2 test "${methods[@]}"
fi

finish
