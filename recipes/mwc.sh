#!/usr/bin/env bash
# The Multilingual Wikipedia Corpus, English and Finnish: LSTM against Mogrifier
#
# The corpus has no stable address; `casctl download mwc-en` says what to put in --mirror.
#
# Hardware: `paper` is 20 runs of 24M parameters for 100,000 updates, one to a GPU of 16 GB. Its evaluation runs on one
# GPU, and the 200 adapting passes of each run may take longer than its training.
#
# Departures: the models have the authors' tuned values, and are not tuned again. A run of white space is one
# character. Dynamic evaluation's settings come from our own search on validation text.
set -euo pipefail
# shellcheck source=recipes/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"
start "$@"

for language in en "fi"; do
  name=mwc-$language methods=()
  wanted "$name" || continue
  case $scale in
    smoke) training=(--arch mogrifier_lm_tiny --max-updates 20) ;;
    small) training=(--arch mogrifier_lm_small "${SMALL_CHARACTER_MODEL[@]}") ;;
    paper) training=(--arch "mogrifier_lm_mwc_$language") methods=(--mc-dropout 200 --dynamic) ;;
  esac
  stream_data "$name" char
  sweep "$name" "$name-char" "${MOGRIFIERS[@]}" "${training[@]}"
  evaluate "$name" test "${methods[@]}"
done

finish
