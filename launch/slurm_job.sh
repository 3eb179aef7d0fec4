#!/usr/bin/env bash
# The job that slurm.sh submits: slurm_job.sh CHECKOUT [GRID OPTIONS]. When it is preempted, or two
# minutes before its time limit, it saves the step in hand and is requeued.
#SBATCH --job-name=bigbird-jax
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -euo pipefail
source "$1/launch/setup.sh"
shift

# The first job on a node with a GPU adds JAX's CUDA build. The others wait for it.
(flock 9 && install) 9>"$venv/.install-lock"

if [[ -n ${SLURM_ARRAY_TASK_ID:-} ]]; then set -- "$@" --task "$SLURM_ARRAY_TASK_ID"; fi
if ((${SLURM_NTASKS:-1} > 1)); then
    hosts=($(scontrol show hostnames "$SLURM_JOB_NODELIST"))
    if ((${#hosts[@]} == 1)); then hosts=(127.0.0.1); fi
    set -- bash -c 'JAX_LOCAL_DEVICE_IDS=$SLURM_LOCALID exec "$@" --process-id "$SLURM_PROCID"' - \
        "$root/launch/grid.sh" "$@" --processes "$SLURM_NTASKS" \
        --coordinator "${hosts[0]}:$((20000 + SLURM_JOB_ID % 10000))"
else
    set -- "$root/launch/grid.sh" "$@"
fi

# Slurm requeues by sending SIGTERM, and this script must outlive the saving that follows.
trap 'scontrol requeue "$SLURM_JOB_ID"' USR1
trap : TERM
# Older versions of srun do not take this over from sbatch.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" "$@" &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step" || true; done
wait "$step"
