#!/usr/bin/env bash
# The Penn Treebank's words and characters: LSTM against Mogrifier, and the ablations
#
# The model "both" adds the cell-aware gate to the Mogrifier. All models of a sweep have one parameter budget. `small`
# searches for each word model's rate and trains it to early stopping, which takes a few hours of one core. It
# leaves out Monte Carlo dropout and dynamic evaluation.
#
# Hardware: `paper` is 50 runs of 24M parameters for up to 200,000 updates, one to a GPU of 16 GB. Its evaluation
# runs on one GPU, and the 200 adapting passes of each run may take longer than its training.
#
# Departures: nothing is tuned here. The word models have the authors' tuned values, and "both" and the ablations have
# the Mogrifier's, as does the character LSTM. Dynamic evaluation's settings come from our own search. The
# scale of Monte Carlo dropout is searched for from 0.1 to 0.9, where the paper starts at 0.6.
set -euo pipefail
# shellcheck source=recipes/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"
start "$@"

case $scale in
  smoke)
    words=(--arch mogrifier_lm_tiny --max-updates 20) characters=("${words[@]}") ablation=("${words[@]}")
    methods=(--mc-dropout 2 --mc-scale 0.8 --dynamic --dynamic-batches 1 --dynamic-lr 1e-6 --tune-tokens 200)
    ;;
  small)
    # This seed draws three rates that are well apart.
    words=(--arch mogrifier_lm_small --search lr=log:2e-3:2e-2 --search-seed 11 --trials 3 --trial-updates 400
      -- --parameter-budget 700k --embed-ratio 0.5 --mogrifier-rank 12 --input-dropout 0.1 --output-dropout 0.1
      --inter-layer-dropout 0.05 --state-dropout 0.05 "${UNTIL_CONVERGED[@]}"
      "${PLAIN_TRAINING[@]}" --warmup-updates 0 --average-patience 1 --average-after 3000)
    characters=(--arch mogrifier_lm_small "${SMALL_CHARACTER_MODEL[@]}")
    ablation=(--arch mogrifier_lm_small --max-updates 1400 --patience 0
      -- --parameter-budget 3.75M --average-after 1100)
    methods=()
    ;;
  paper)
    words=(--arch mogrifier_lm_ptb) characters=(--arch mogrifier_lm_ptb_char)
    ablation=(--arch mogrifier_lm_ptb --max-updates 60000 -- --tokens-per-sample 35 --average-after 48000
      --average-patience 25 --validate-interval-updates 100 --save-interval-updates 1000)
    methods=(--mc-dropout 200 --dynamic)
    ;;
esac

if wanted ptb-word; then
  stream_data ptb word
  sweep ptb-word ptb-word "${MOGRIFIERS[@]}" --model "both=--cell cas" "${words[@]}"
  evaluate ptb-word test "${methods[@]}"
fi

if wanted ptb-char; then
  stream_data ptb char
  sweep ptb-char ptb-char "${MOGRIFIERS[@]}" "${characters[@]}"
  # Adapting to characters is too slow for a smoke test.
  if [[ $scale == paper ]]; then evaluate ptb-char test "${methods[@]}"; else evaluate ptb-char test; fi
fi

if wanted ptb-ablation; then
  stream_data ptb word
  sweep ptb-ablation ptb-word "${MOGRIFIERS[@]}" --model "full-rank=--mogrifier-rank 0" \
    --model "no-zigzag=--mogrifier-variant no-zigzag" --model "mlstm=--mogrifier-variant mlstm" "${ablation[@]}"
  evaluate ptb-ablation valid
fi

finish
