#!/usr/bin/env bash
# Five context-free languages: transformers and LSTMs, with each stack and with none
#
# `small` trains each model for three epochs at one rate, and has the LSTMs in sweeps of their own, TASK-rnn. The sweeps
# TASK-rns train the RNS-RNN of DuSell and Chiang (2022), with each rate of their grid as a model and each restart as a
# seed. A restart stops once it is within 0.05 nats. `small` has the two highest rates, or only the highest for the
# two tasks that need three states.
#
# Hardware: `paper` is 700 runs of at most 46,000 parameters. They need little of a GPU, so raise --jobs.
#
# Departures: all runs of a task share one training set, where the paper draws one for each restart. Its plots show the
# best of 10 restarts, which is the chosen trial here; it gives no figures.
set -euo pipefail
# shellcheck source=recipes/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"
start "$@"

models=("${TRANSFORMERS[@]}") rnns=() sizes=() rns_training=()
rates=(0.01 0.005)
for model in lstm=none lstm-sup=superposition lstm-nd=nondeterministic; do
  rnns+=(--model "${model%=*}=--arch stack_rnn_lm_cfl --stack ${model#*=}")
done
case $scale in
  smoke)
    training=(--max-updates 10) rns_training=("${training[@]}")
    sizes=(--train-size 100 --valid-size 20 --test-size 2 --lengths 10 20 --test-lengths 10 24)
    ;;
  small) training=(--max-updates 3000 --patience 0) ;;
  paper)
    training=(--search lr=log:5e-4:1e-2 --trials 10)
    models+=("${rnns[@]}")
    rates+=(0.001 0.0005)
    ;;
esac

for task in marked-reversal unmarked-reversal padded-reversal dyck hardest-cfl; do
  if wanted "$task"; then
    prepare "$task" cfl "$task" "${sizes[@]}"
    sweep "$task" "$task" --arch stack_transformer_lm_cfl "${models[@]}" "${training[@]}"
    for split in valid test; do evaluate "$task" "$split"; done
  fi
  if [[ $scale == small ]] && wanted "$task-rnn"; then
    prepare "$task" cfl "$task"
    sweep "$task-rnn" "$task" --arch stack_rnn_lm_cfl "${rnns[@]}" "${training[@]}" -- --lr 0.005
    for split in valid test; do evaluate "$task-rnn" "$split"; done
  fi
  if wanted "$task-rns"; then
    prepare "$task" cfl "$task" "${sizes[@]}"
    grid=()
    for rate in "${rates[@]}"; do
      grid+=(--model "lr-$rate=--lr $rate")
      if [[ $scale == small && $task =~ padded|hardest ]]; then break; fi
    done
    sweep "$task-rns" "$task" --arch stack_rnn_lm_rns "${grid[@]}" "${rns_training[@]}" -- --stop-within 0.05
    for split in valid test; do evaluate "$task-rns" "$split"; done
  fi
done

finish
