#!/usr/bin/env bash
# Syntax after child-directed speech: test suites, reading times and trees
#
# A transformer, the same with each stack, and a Mogrifier of one size are trained on CHILDES. They are then tried on
# the test suites, and on the reading times and trees of Natural Stories. `small` has only Zorro of the suites, since
# that alone keeps to a child's vocabulary. Neither CHILDES nor Natural Stories may be used commercially.
#
# Hardware: `paper` is 60 runs of 5M parameters, one to a GPU of any size.
#
# Departures: this follows no one paper. Its sample of CHILDES has 0.8M words, where Huebner et al. (2021) have 5M.
set -euo pipefail
# shellcheck source=recipes/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"
start "$@"

suites=(zorro blimp syntaxgym marvin-linzen) vocabulary=4000
transformers=("${TRANSFORMERS[@]}") mogrifier="--arch mogrifier_lm_small"
case $scale in
  smoke) training=(--max-updates 10 -- --parameter-budget 100k) vocabulary=500 ;;
  small)
    training=(--max-updates 2200 --patience 0 -- --parameter-budget 1M --lr-scheduler cosine --warmup-updates 100
      "${PLAIN_TRAINING[@]}" --average-after 0)
    adam="--optimizer cas_adam --lr 0.005 --adam-betas 0.9,0.999 --weight-decay 0 --clip-norm 5"
    dropout="--dropout 0.1 --attention-dropout 0.1 --activation-dropout 0.1"
    transformers=("${TRANSFORMERS[@]/=/=$adam $dropout }")
    mogrifier+=" --input-dropout 0.25 --output-dropout 0.25"
    suites=(zorro)
    ;;
  paper) training=(--search lr=log:3e-4:5e-3 --trials 10 -- --parameter-budget 5M) ;;
esac

if wanted childes; then
  fetch childes
  prepare childes lm --unit subword --vocab-size "$vocabulary" --lowercase --split-punctuation \
    --train "$text/childes/train.txt" --valid "$text/childes/valid.txt" --test "$text/childes/test.txt"
  sweep childes childes --arch stack_transformer_lm_small "${transformers[@]}" \
    --model "mogrifier=$mogrifier" "${training[@]}"
  evaluate childes test --each-line

  for suite in "${suites[@]}"; do
    fetch "$suite"
    run syntax "$out/childes" "$text/$suite" --save "$suite"
  done

  fetch natural-stories
  stories=$text/natural-stories
  run parse "$out/childes" --gold "$stories/trees.txt" --save trees
  for model in tf tf-sup tf-nd mogrifier; do
    for ((seed = 1; seed <= seeds; seed++)); do
      table=$out/reading-times/$model/seed-$seed.tsv
      [[ -f $table ]] || run score "$out/childes/$model/seed-$seed" --per-word --input "$stories/words.tsv" \
        --text-column word --story-column item --keep-column zone --keep-column meanItemRT --output "$table"
    done
  done
  $dry_run || "$(find_python)" "$ROOT/recipes/reading_times.py" "$out/reading-times" | tee "$out/reading-times.md"
fi

finish
