#!/usr/bin/env bash
# Question formation: does a model front the main auxiliary or the first one?
#
# Training never has a question whose subject has a relative clause, and the split `gen` has only those. Each model
# is measured by the probability that it gives to the right question, and to that question's first word.
#
# Hardware: `paper` is 75 runs of 200,000 parameters. They need little of a GPU, so raise --jobs.
#
# Departures: this follows DuSell and Cotterell's code. Validation is after each epoch of 100,000 examples and not
# every 80,000, and batches are formed once.
set -euo pipefail
# shellcheck source=recipes/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"
start "$@"

models=("${TRANSFORMERS[@]}")
case $scale in
  smoke) training=(--max-updates 10) ;;
  small) training=(--max-updates 4500 --patience 0 -- --lr 0.003 --lr-scheduler cosine --warmup-updates 200) ;;
  paper)
    training=(--search lr=log:1e-5:1e-3 --search max-tokens=int:512:2048 --trials 10)
    for model in tf-sup-2=superposition tf-nd-2=nondeterministic; do
      models+=(--model "${model%=*}=--stack ${model#*=} --stack-layers 2,4")
    done
    ;;
esac

name=question-formation
if wanted "$name"; then
  fetch "$name"
  # The tab between a sentence and its question is read as a space.
  prepare "$name" lm --unit word --lines --train "$text/$name/train.txt" --valid "$text/$name/valid.txt" \
    --test "$text/$name/test.txt" --split "gen=$text/$name/gen.txt"
  sweep "$name" "$name" --arch stack_transformer_lm_question "${models[@]}" "${training[@]}"
  for split in test gen; do evaluate "$name" "$split" --marker quest --marker decl; done
fi

finish
