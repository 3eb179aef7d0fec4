#!/usr/bin/env bash
# One task of slurm_job.sh, on its node: slurm_task.sh TASKS [GRID OPTIONS]. It needs no network.
set -euo pipefail
source "$(dirname "$0")/setup.sh"
tasks=$1
shift

if [[ ! -x $python ]]; then
    echo "error: $HOSTNAME has no $python. Submit with launch/slurm.sh, which installs, from a" \
        "checkout that the nodes can see." >&2
    exit 2
fi
export HF_HUB_OFFLINE=${HF_HUB_OFFLINE:-1}
# Which of these are set depends on Slurm's version, and on how the GPUs were asked for.
gpus=${SLURM_JOB_GPUS:-}${SLURM_STEP_GPUS:-}${SLURM_GPUS:-}${SLURM_GPUS_PER_NODE:-}
gpus+=${SLURM_GPUS_PER_TASK:-}
if [[ -n $gpus || ${SLURM_GPUS_ON_NODE:-0} != 0 ]]; then require_gpu; fi

if ((tasks > 1)); then set -- "$@" --process-id "$SLURM_PROCID"; fi
# Tasks that share a node take a GPU each. With --gpus-per-task, Slurm has shared them out already,
# and each task numbers its own from 0.
if ((tasks > ${SLURM_JOB_NUM_NODES:-1})) && [[ -z ${SLURM_GPUS_PER_TASK:-} ]]; then
    export JAX_LOCAL_DEVICE_IDS=$SLURM_LOCALID
fi
exec_grid "$@"
