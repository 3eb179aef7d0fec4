#!/usr/bin/env bash
# configs/one_gpu.py on every GPU of this machine. Arguments go to experiments.grid.
set -euo pipefail
here=$(dirname "$0")

if [[ $(nvidia-smi -L 2>/dev/null) != GPU* ]]; then
    echo "error: nvidia-smi lists no GPU. Install NVIDIA's driver, or use launch/grid.sh." >&2
    exit 2
fi
# Naming the platform makes a broken CUDA an error, where JAX would fall back to the CPU.
JAX_PLATFORMS=cuda,cpu exec "$here/grid.sh" --config one_gpu "$@"
