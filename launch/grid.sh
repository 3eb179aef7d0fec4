#!/usr/bin/env bash
# Makes .venv, installs, and runs the grid. Arguments go to experiments.grid: try --help.
set -euo pipefail
source "$(dirname "$0")/setup.sh"

install
# The caller's folder stays current, so that relative paths mean what the caller meant.
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
exec "$python" -P -m experiments.grid --config "$root/configs/aft_bayes.py" "$@"
