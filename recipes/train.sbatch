#!/usr/bin/env bash
# Trains on all GPUs of all the job's machines, and requeues until the run has reached its limit.
# Usage: sbatch [--nodes N --partition P ...] train.sbatch DATA --arch ARCH --out RUN [casctl train's options]
# Submit it with casctl on the PATH. DATA and RUN must be on a file system that the machines share.
# Compiled kernels go under TMPDIR, so that should be on each machine's own disk. If it is not, set TRITON_HOME.
#SBATCH --job-name=casctl
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Ten minutes before the end, ask the run to validate and save. Raise this if that takes longer.
#SBATCH --signal=TERM@600
set -uo pipefail

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export ENDPOINT="$first:$((20000 + SLURM_JOB_ID % 10000))"
STOPPED=$(mktemp -d)/stopped
export STOPPED
trap 'rm -r "${STOPPED%/*}"' EXIT

# One machine's part. A run that SIGTERM stopped has saved, and must not count as a bad exit, which ends the others.
# shellcheck disable=SC2317,SC2329 # srun calls it
machine() {
  casctl train --nnodes "$SLURM_NNODES" --node-rank "$SLURM_NODEID" --rdzv-endpoint "$ENDPOINT" \
    --rdzv-id "$SLURM_JOB_ID" "$@" &
  local child=$! status
  trap 'kill -TERM "$child"' TERM
  while kill -0 "$child" 2>/dev/null; do wait "$child"; done # a signal cuts a wait short
  wait "$child"
  status=$?
  if ((status != 143)); then return "$status"; fi
  if ((SLURM_NODEID == 0)); then touch "$STOPPED"; fi # this script runs on that machine too
}

# In Slurm 22.05 and 23.02 srun does not inherit --cpus-per-task, and all trainers of a machine would share a core.
srun --kill-on-bad-exit=1 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
  bash -c "$(declare -f machine); machine \"\$@\"" casctl "$@" || exit

# SLURM itself requeues a job that it pre-empts, and none that was cancelled.
if [[ -e $STOPPED && $(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T) == RUNNING ]]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
