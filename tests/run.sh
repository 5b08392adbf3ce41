#!/usr/bin/env bash
# Installs into .venv-dev and runs the tests. Arguments go to pytest.
set -euo pipefail
# shellcheck source=recipes/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/../recipes/lib.sh"

if [[ -n ${CAS_TEST_DATA:-} ]]; then CAS_TEST_DATA=$(cd "$CAS_TEST_DATA" && pwd); fi
use_environment "$ROOT/.venv-dev" "[dev]"
cd "$ROOT"
# Most of the time goes to small trainings, which gain nothing from a second thread.
OMP_NUM_THREADS=1 exec python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile "$@"
