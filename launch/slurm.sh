#!/usr/bin/env bash
# Submits the grid to Slurm. Arguments before -- go to sbatch, and the rest to experiments.grid.
#
#   launch/slurm.sh array --gpus=1 --time=4:00:00 -- --config one_gpu
#   launch/slurm.sh nodes --nodes=4 --ntasks-per-node=8 --gpus-per-node=8 -- --config arxiv
#
# `array` makes a task of each run. `nodes` spreads each run over the job, with a task for each GPU.
set -euo pipefail
source "$(dirname "$0")/setup.sh"

mode=${1:-}
if [[ $mode != array && $mode != nodes ]]; then
    echo "error: the usage is $0 array|nodes [SBATCH OPTIONS] -- [GRID OPTIONS]" >&2
    exit 2
fi
shift
options=()
while (($#)) && [[ $1 != -- ]]; do
    options+=("$1")
    shift
done
(($#)) && shift

# The dry run finds a mistake in the config before the job has queued, and counts the runs.
listing=$("$root/launch/grid.sh" "$@" --dry-run)
if [[ $mode == array ]]; then options=("--array=0-$((${listing##* } - 1))" "${options[@]}"); fi
exec sbatch "${options[@]}" "$root/launch/slurm_job.sh" "$root" "$@"
