#!/usr/bin/env bash
# From a fresh clone to translations and BLEU.
set -euo pipefail
# shellcheck source=recipes/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"

usage() {
  cat <<'END'
Usage: recipes/quickstart.sh [multi30k] [--mirror DIR] [--out DIR] [--no-install]

  (no corpus)   train cas_lstm_tiny on a generated corpus; nothing is downloaded but the packages
  multi30k      train cas_lstm_small on Multi30k German to English for 10 minutes
  --mirror DIR  take Multi30k's .gz files from DIR or DIR/multi30k
  --out DIR     where text, data and run go (default: runs/CORPUS in the checkout)
  --no-install  use the casctl on PATH, in place of installing into .venv

Running it again skips what is done and resumes training.
END
}

corpus=verb-final
training=(--arch cas_lstm_tiny --max-epochs 2)
mirror=()
out=
install=true
while (($#)); do
  case $1 in
    multi30k)
      corpus=multi30k
      training=(--arch cas_lstm_small --max-minutes 10)
      ;;
    --mirror)
      [[ -d ${2:-} ]] || fail "--mirror needs an existing folder."
      mirror=(--mirror "$2")
      shift
      ;;
    --out)
      [[ -n ${2:-} ]] || fail "--out needs a folder."
      out=$2
      shift
      ;;
    --no-install) install=false ;;
    -h | --help)
      usage
      exit
      ;;
    *) fail "Unknown argument '$1'. See --help." ;;
  esac
  shift
done
out=${out:-$ROOT/runs/$corpus}
text=$out/text

if $install; then use_environment "$ROOT/.venv"; fi

say "Getting the text"
[[ -d $text ]] || casctl download "$corpus" --out "$text" ${mirror[@]+"${mirror[@]}"}

say "Preprocessing"
[[ -d $out/data ]] || casctl preprocess translation --out "$out/data" \
  --train "$text"/train.{de,en} --valid "$text"/valid.{de,en} --test "$text"/test.{de,en}

say "Training"
casctl train "$out/data" --out "$out/run" "${training[@]}"

say "Translating held-out sentences"
figures=$(casctl evaluate "$out/run" --split test --output "$out/test.out.en")
for line in 1 2 3; do
  printf 'source:    %s\nmodel:     %s\nreference: %s\n\n' "$(sed -n "${line}p" "$text/test.de")" \
    "$(sed -n "${line}p" "$out/test.out.en")" "$(sed -n "${line}p" "$text/test.en")"
done
printf '%s\n' "$figures"

say "Try it yourself"
printf "echo '%s' | %q translate %q\n" "$(sed -n 4p "$text/test.de")" "$(command -v casctl)" "$out/run" >&2
