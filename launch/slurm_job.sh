#!/usr/bin/env bash
# The job that slurm.sh submits: slurm_job.sh CHECKOUT [GRID OPTIONS]. When it is preempted, or two
# minutes before its time limit, it saves the step in hand and is requeued.
#SBATCH --job-name=bigbird-jax
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -euo pipefail
root=$1
shift

job=${SLURM_JOB_ID:-}
if [[ -n ${SLURM_ARRAY_TASK_ID:-} ]]; then
    set -- "$@" --task "$SLURM_ARRAY_TASK_ID"
    # One task's SLURM_JOB_ID is also the array's, and requeueing that would stop every task.
    job=${SLURM_ARRAY_JOB_ID:-}_$SLURM_ARRAY_TASK_ID
fi
# Without --ntasks, SLURM_NTASKS may be unset, and srun starts so many on each node, or else one.
tasks=${SLURM_NTASKS:-$((${SLURM_JOB_NUM_NODES:-1} * ${SLURM_NTASKS_PER_NODE:-1}))}
if ((tasks > 1)); then
    hosts=($(scontrol show hostnames "$SLURM_JOB_NODELIST"))
    if ((${#hosts[@]} == 1)); then hosts=(127.0.0.1); fi
    set -- "$@" --processes "$tasks" --coordinator "${hosts[0]}:$((20000 + SLURM_JOB_ID % 10000))"
fi

# Slurm requeues by sending SIGTERM, and this script must outlive the saving that follows.
trap 'scontrol requeue "$job"' USR1
trap : TERM
# Some versions of srun do not take the number of cores over from sbatch.
srun ${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"} \
    "$root/launch/slurm_task.sh" "$tasks" "$@" &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step" || true; done
wait "$step"
