#!/usr/bin/env bash
# Makes .venv, installs, and runs the grid. Arguments go to experiments.grid: try --help.
set -euo pipefail
source "$(dirname "$0")/setup.sh"

install
exec_grid "$@"
