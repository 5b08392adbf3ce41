#!/usr/bin/env bash
# Reverse copy: LSTM against Mogrifier, by length and vocabulary
#
# Hardware: `paper` is 240 runs of 10M or 24M parameters for 20,000 updates, one to a GPU of 16 GB, and 200 GB
# of disk.
#
# Departures: the paper tuned each model at each length, and gives plots but not those settings. Here each gets 10
# trials of the rate and the embedding ratio, in ranges of our own.
set -euo pipefail
# shellcheck source=recipes/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"
start "$@"

# A setting is a vocabulary, a parameter budget and a length.
case $scale in
  smoke)
    settings=("10 20k 5") sizes=(--train-size 500 --valid-size 50 --test-size 50) training=(--max-updates 20)
    ;;
  small)
    settings=("100 500k "{10,20}) sizes=(--train-size 100000 --valid-size 500 --test-size 2000)
    training=(--max-updates 3000)
    ;;
  paper)
    settings=({"1000 10M ","10000 24M "}{50,100,150,200}) sizes=()
    training=(--search lr=log:3e-4:5e-3 --search embed-ratio=log:0.03:1 --trials 10)
    ;;
esac

for setting in "${settings[@]}"; do
  read -r vocabulary budget length <<<"$setting"
  name=copy-$vocabulary-$length
  wanted "$name" || continue
  prepare "$name" reverse-copy --vocab-size "$vocabulary" --length "$length" "${sizes[@]}"
  sweep "$name" "$name" --arch mogrifier_reverse_copy "${MOGRIFIERS[@]}" "${training[@]}" \
    -- --parameter-budget "$budget"
  evaluate "$name" test
done

finish
