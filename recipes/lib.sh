# shellcheck shell=bash
# Shared by the recipes and the test scripts. Source it.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

say() { printf '\n== %s\n' "$*" >&2; }

fail() {
  printf 'Error: %s\n' "$*" >&2
  exit 1
}

# The first of these that exists. fairseq needs no compiler on 3.11 and 3.12.
find_python() {
  local name
  for name in ${PYTHON:+"$PYTHON"} python3.11 python3.12 python3; do
    if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null; then
      printf '%s\n' "$name"
      return
    fi
  done
  fail "No Python 3.10 or newer was found. Install Python 3.11, or name one in PYTHON."
}

# A checksum of everything that goes into the installed package.
source_checksum() (
  cd "$ROOT" &&
    find pyproject.toml setup.py recipes/constraints.txt cas_lstm_plugins cli/casctl -type f ! -name '*.pyc' \
      -exec cksum {} + | sort | cksum
)

# install_into FOLDER [EXTRAS]
install_into() {
  local folder=$1 extras=${2:-} python
  if [[ ! -x $folder/bin/pip ]]; then
    python=$(find_python)
    "$python" -m venv "$folder" || fail "Could not make $folder. On Debian and Ubuntu, install python3-venv."
  fi
  say "Installing into $folder"
  # setuptools would package files that an earlier build left behind.
  rm -rf "$ROOT/build"
  "$folder/bin/python" -m pip install --no-compile --disable-pip-version-check \
    --constraint "$ROOT/recipes/constraints.txt" "$ROOT$extras" >"$folder/install.log" 2>&1 || {
    tail -n 20 "$folder/install.log" >&2
    fail "The install failed; all of pip's output is in $folder/install.log."
  }
}

# use_environment FOLDER [EXTRAS]: put a virtual environment with this checkout first on PATH. Installs only if the
# checkout has changed since the last time.
use_environment() {
  local folder=$1 extras=${2:-} stamp=$1/installed-source current
  current="$(source_checksum) $ROOT$extras"
  if [[ ! -x $folder/bin/casctl || ! -f $stamp || $(<"$stamp") != "$current" ]]; then
    rm -f "$stamp"
    install_into "$folder" "$extras"
    echo "$current" >"$stamp"
  fi
  # The install compiled nothing, so Python must be free to keep what it compiles, or every start takes seconds longer.
  unset PYTHONDONTWRITEBYTECODE
  export PATH="$folder/bin:$PATH"
}

# The rest is for the experiments. A recipe calls `start "$@"`, then its stages, then `finish`.

# shellcheck disable=SC2034 # the recipes use them
{
  TRANSFORMERS=(--model "tf=--stack none" --model "tf-sup=--stack superposition"
    --model "tf-nd=--stack nondeterministic")
  MOGRIFIERS=(--model "lstm=--mogrifier-rounds 0" --model mogrifier)
  CLASSIFIERS=(--model "lstm=--cell lstm" --model cas)
  # An epoch that gains less than 0.5% halves the rate. Two of them in a row, with less than that together, end the run.
  UNTIL_CONVERGED=(--lr-scheduler cas_plateau --lr-patience 0 --min-gain 0.005 --patience 2)
  # Turns off the small presets' means of saving time, for sweeps whose figures are in the manual or in a paper.
  PLAIN_TRAINING=(--softmax-samples 0 --embedding-lr-factor 1 --output-init plain --dropout-epochs 0 --average-power 0)
  SMALL_CHARACTER_MODEL=(--max-updates 4000 --patience 0 -- --parameter-budget 1M --tokens-per-sample 70)
  SMALL_PAIR_MODEL=(--max-updates 2000 -- --hidden-size 100 --embed-dim 100 --head-size 300 --lr-period-updates 2000)
}

recipe_help() {
  awk 'NR > 1 && !sub(/^# ?/, "") { exit } NR > 1' "$0"
  cat <<END

Usage: $0 [OPTIONS]

  --scale NAME      smoke (minutes; only shows that it runs), small (a laptop; the default) or paper
  --out DIR         where everything goes (default: runs/RECIPE-SCALE in the checkout)
  --mirror DIR      take the corpora from here, not from the network
  --seeds N         runs of each model (default: 1, 3 or 5, by scale)
  --gpus LIST       the GPUs to use, as in 0,1, or none (default: all that are visible)
  --jobs N          runs at once (default: one to a GPU; a large run takes all)
  --precision NAME  fp32, tf32, bf16 or fp16 (default: fp32; at the scale paper, tf32 or for WMT bf16, if the GPUs can)
  --only PATTERN    only the sweeps whose names match; may be repeated
  --dry-run         print the commands, and do nothing
  --estimate        time a few updates of each model on stand-in text, and print the hours and disk needed

Running it again skips what is done and resumes training.
END
}

start() {
  ((BASH_VERSINFO[0] * 100 + BASH_VERSINFO[1] >= 404)) || fail "The recipes need bash 4.4 or newer. Install that."
  scale=small out='' mirror='' seeds='' jobs='' dry_run=false estimate=false
  given=() only=() precision=() swept=false smoke_lines=300
  while (($#)); do
    case $1 in
      -h | --help) recipe_help && exit ;;
      --dry-run) dry_run=true ;;
      --estimate) estimate=true ;;
      --*=*) set -- "" "${1%%=*}" "${1#*=}" "${@:2}" ;;
      --scale | --out | --mirror | --seeds | --gpus | --jobs | --precision | --only)
        [[ -n ${2:-} ]] || fail "$1 needs a value. See --help."
        [[ $1 == --only || " ${given[*]} " != *" $1 "* ]] || fail "$1 is given twice, and takes one value. Give it once."
        given+=("$1")
        case $1 in
          --gpus) export CUDA_VISIBLE_DEVICES=${2#none} ;;
          --precision) precision=("$1" "$2") ;;
          --only) only+=("$2") ;;
          *) printf -v "${1#--}" %s "$2" ;;
        esac
        shift
        ;;
      *) fail "Unknown argument '$1'. See --help." ;;
    esac
    shift
  done
  [[ $scale =~ ^(smoke|small|paper)$ ]] || fail "--scale is '$scale'. Give smoke, small or paper."
  [[ -z $mirror || -d $mirror ]] || fail "--mirror needs an existing folder."
  [[ ${seeds:-1}/${jobs:-1} =~ ^[1-9][0-9]*/[1-9][0-9]*$ ]] || fail "--seeds and --jobs need a number from 1 up."
  seeds=${seeds:-$(by_scale 1 3 5)}
  # A sweep that has begun keeps its precision.
  if [[ $scale == paper && ${#precision[@]} == 0 ]]; then precision=(--precision auto); fi
  local stamp
  out=${out:-$ROOT/runs/$(basename "$0" .sh)-$scale}
  text=$out/text stamp=$out/.scale  # one for the folder: recipes share its text and data
  [[ ! -s $stamp || $(<"$stamp") == "$scale" ]] || fail "$out is at scale $(<"$stamp"). Choose another --out."
  if $dry_run; then estimate=false && return; fi
  command -v casctl >/dev/null || use_environment "$ROOT/.venv"
  if $estimate; then
    # A dry run in a scratch folder. `run` lists the commands there, and `finish` has them estimated.
    rehearsal=$(mktemp -d) || fail "Could not make a temporary folder. Set TMPDIR to one that you can write in."
    trap 'rm -rf "$rehearsal"' EXIT
    out=$rehearsal text=$rehearsal/text dry_run=true
    return
  fi
  mkdir -p "$out"
  [[ -s $stamp ]] || echo "$scale" >"$stamp" # another recipe may be reading it
}

# by_scale SMOKE SMALL PAPER
by_scale() {
  case $scale in smoke) echo "$1" ;; small) echo "$2" ;; paper) echo "$3" ;; esac
}

wanted() {
  local pattern
  for pattern in "${only[@]:-*}"; do
    # shellcheck disable=SC2053 # it is a pattern
    if [[ $1 == $pattern ]]; then return; fi
  done
  return 1
}

run() {
  local line
  printf -v line ' %q' "$@"
  if $estimate; then
    printf '%s\0' "$#" "$@" >>"$out/commands"
  elif $dry_run; then
    echo "casctl$line"
  else
    say "casctl$line" && casctl "$@"
  fi
}

# fetch CORPUS [LINES]: into $text/CORPUS. At scale small, only so many lines of each file.
fetch() {
  local how=()
  case $scale in
    smoke) how=(--head "$smoke_lines" --stand-in) ;;
    small) how=(${2:+--head "$2"}) ;;
    paper) how=(--whole) ;;
  esac
  [[ -d $text/$1 ]] || run download "$1" --out "$text/$1" ${mirror:+--mirror "$mirror"} "${how[@]}"
}

# prepare DATA ARGUMENTS...
prepare() {
  [[ -d $out/data/$1 ]] || run preprocess "${@:2}" --out "$out/data/$1"
}

# stream_data CORPUS UNIT [LINES]: makes the data CORPUS-UNIT for a language model.
stream_data() {
  fetch "$1" "${3:-}"
  prepare "$1-$2" lm --unit "$2" --train "$text/$1/train.txt" --valid "$text/$1/valid.txt" --test "$text/$1/test.txt"
}

# labelled_data DATA ARGUMENTS...: for a classifier, with GloVe at every scale but small.
labelled_data() {
  local vectors=()
  if [[ $scale != small ]]; then
    fetch glove
    vectors=(--vectors "$text/glove/vectors.txt")
  fi
  prepare "$1" classification "${@:2}" "${vectors[@]}"
}

# sweep NAME DATA ARGUMENTS...
sweep() {
  swept=true
  run sweep "$out/data/$2" --out "$out/$1" --seeds "$seeds" ${jobs:+--jobs "$jobs"} "${precision[@]}" "${@:3}"
}

# evaluate SWEEP SPLIT ARGUMENTS...: saved under the split's name, unless the arguments have a --save.
evaluate() {
  local save=(--save "$2")
  if [[ " ${*:3} " == *" --save "* ]]; then save=(); fi
  run evaluate "$out/$1" --split "$2" "${save[@]}" "${@:3}"
}

# average RUN DATA COUNT BEAM [OPTION]: exports the mean of its last checkpoints, with that model's scores beside it.
average() {
  local model=$out/averaged/$1 split
  [[ -d $model ]] || run export "$out/$1" --average "$3" --out "$model" "${@:5}" || return
  for split in valid test; do
    local scoring=(run evaluate "$model" --data "$out/data/$2" --split "$split" --beam "$4" --json)
    if $dry_run; then
      "${scoring[@]}"
    elif [[ ! -s $model.$split.json ]]; then
      "${scoring[@]}" >"$model.$split.json" || return
    fi
  done
}

# The recipe's first line is the report's title, and its paragraph of departures a note.
finish() {
  $swept || fail "No sweep is called ${only[*]}. --dry-run shows their folders."
  local departures note
  departures=$(recipe_help | awk -v RS= 'sub(/^Departures/, "& at the scale paper") { gsub(/\n/, " "); print }')
  note=$(by_scale "Scale smoke: this shows that the recipe runs, and its figures mean nothing." \
    "Scale small: less training than the paper's, and in most sweeps smaller models, so expect worse figures." \
    "Scale paper.")
  run report "$out" --title "$(sed -n '2s/^# //p' "$0")" --note "$note" --note "$departures" \
    --published "$ROOT/recipes/published.json"
  if $estimate; then casctl estimate "$out/commands"; fi
}
