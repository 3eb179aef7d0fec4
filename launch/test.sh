#!/usr/bin/env bash
# Makes .venv, installs, and runs the tests. Arguments go to pytest: -m "not slow" is quick.
# EXTRAS=test,peers adds PyTorch and transformers, for the comparisons with Hugging Face.
set -euo pipefail
source "$(dirname "$0")/setup.sh"

install "${EXTRAS:-test}"
cd "$root"
# Work stealing keeps a file's tests in one process, which then trains and compiles for them once.
JAX_PLATFORMS=${JAX_PLATFORMS:-cpu} exec "$python" -m pytest \
    --numprocesses auto --maxprocesses 4 --dist worksteal "$@"
