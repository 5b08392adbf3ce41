#!/usr/bin/env bash
# enwik8: LSTM against Mogrifier, at 48M and 96M parameters
#
# Hardware: `paper` is meant for 8 GPUs of 16 GB; each of its 20 runs takes all of them for 40,000 updates of 64,000
# bytes. Its evaluation reads 5 MB as one stream, 200 times for each run, on one GPU. `small` keeps 50,000 lines.
#
# Departures: the models have the authors' tuned values, and are not tuned again. The vocabulary has all 256 bytes, not
# the 205 that occur. Dynamic evaluation's settings come from our own search on validation text.
set -euo pipefail
# shellcheck source=recipes/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"
start "$@"

case $scale in
  smoke) archs=(tiny) training=(--max-updates 20) ;;
  small) archs=(small) training=("${SMALL_CHARACTER_MODEL[@]}") ;;
  paper) archs=(enwik8 enwik8_96m) training=() jobs=${jobs:-1} ;;
esac

for arch in "${archs[@]}"; do
  name=enwik8
  if [[ $arch == *96m ]]; then name=enwik8-96m; fi
  wanted "$name" || continue
  stream_data enwik8 byte 50000
  sweep "$name" enwik8-byte --arch "mogrifier_lm_$arch" "${MOGRIFIERS[@]}" "${training[@]}"
  if [[ $scale == paper ]]; then
    evaluate "$name" test --dynamic
    evaluate "$name" test --mc-dropout 200 --save test-mc # the paper does not combine the two here
  else
    evaluate "$name" test
  fi
done

finish
