#!/usr/bin/env bash
# configs/one_gpu.py on every GPU of this machine. Arguments go to experiments.grid.
set -euo pipefail
source "$(dirname "$0")/setup.sh"

if ! has_gpu; then
    echo "error: nvidia-smi lists no GPU. Install NVIDIA's driver, or use launch/grid.sh." >&2
    exit 2
fi
install
require_gpu
exec_grid --config one_gpu "$@"
