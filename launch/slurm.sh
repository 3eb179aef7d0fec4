#!/usr/bin/env bash
# Submits the grid to Slurm. Arguments before -- go to sbatch, and the rest to experiments.grid.
#
#   launch/slurm.sh array --gpus=1 --time=4:00:00 -- --config one_gpu
#   launch/slurm.sh nodes --nodes=4 --ntasks-per-node=8 --gpus-per-node=8 -- --config arxiv
#
# `array` makes a task of each run. `nodes` spreads each run over all the job's tasks.
# All installing and downloading is done here, since compute nodes often have no network.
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

# Whether an option for sbatch, or one of the variables that stand in for them, matches a pattern.
asks_for() {
    local variables=" ${SBATCH_GRES:+--gres=$SBATCH_GRES}"
    variables+=" ${SBATCH_GPUS:+--gpus} ${SBATCH_GPUS_PER_NODE:+--gpus} ${SBATCH_GPUS_PER_TASK:+--gpus}"
    variables+=" ${SBATCH_MEM_PER_NODE:+--mem} ${SBATCH_MEM_PER_CPU:+--mem} ${SBATCH_MEM_PER_GPU:+--mem}"
    variables+=" ${SBATCH_CPUS_PER_GPU:+--cpus-per-gpu}"
    [[ " ${options[*]:-} $variables " =~ \ ($1) ]]
}

# A cluster's default is often one core and a few GB. Slurm refuses two ways of asking for the same
# thing, so these are no #SBATCH lines.
asks_for '-c|--cpus-per-' || options+=(--cpus-per-task=8)
if ! asks_for '--mem[= ]|--mem-per-'; then
    if [[ $mode == array ]]; then options+=(--mem=32G); else options+=(--mem-per-cpu=4G); fi
fi

# The machine that submits seldom has a GPU of its own.
if asks_for '-G|--gpus|--(gres|tres-per-task)[= ][^ ]*gpu'; then install '' cuda; else install; fi
# The dry run finds a mistake in the config before any large download, and counts the runs.
listing=$(JAX_PLATFORMS=cpu exec_grid "$@" --dry-run)
(JAX_PLATFORMS=cpu exec_grid "$@" --prepare)

if [[ $mode == array ]]; then options=("--array=0-$((${listing##* } - 1))" "${options[@]}"); fi
exec sbatch "${options[@]}" "$root/launch/slurm_job.sh" "$root" "$@"
