# shellcheck shell=bash
# Shared by the scripts that set themselves up. Source it.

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

# use_environment FOLDER [EXTRAS]: install this checkout into a virtual environment, and put that first on PATH.
use_environment() {
  local folder=$1 extras=${2:-} python
  if [[ ! -x $folder/bin/pip ]]; then
    python=$(find_python)
    "$python" -m venv "$folder" || fail "Could not make $folder. On Debian and Ubuntu, install python3-venv."
  fi
  say "Installing into $folder"
  # setuptools would package files that an earlier build left behind.
  rm -rf "$ROOT/build"
  # torch is held to the release that the tests and the published figures use.
  "$folder/bin/python" -m pip install --no-compile "$ROOT$extras" torch==2.13.0 >"$folder/install.log" 2>&1 || {
    tail -n 20 "$folder/install.log" >&2
    fail "The install failed; all of pip's output is in $folder/install.log."
  }
  # The install compiled nothing, so Python must be free to keep what it compiles, or every start takes seconds longer.
  unset PYTHONDONTWRITEBYTECODE
  export PATH="$folder/bin:$PATH"
}
