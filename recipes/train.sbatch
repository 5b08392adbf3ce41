#!/usr/bin/env bash
# Trains on all GPUs of all the job's machines, and requeues until the run has reached its limit.
# Usage: sbatch [--nodes N --partition P ...] train.sbatch DATA --arch ARCH --out RUN [casctl train's options]
# Submit it with casctl on the PATH. DATA and RUN must be on a file system that the machines share.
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

# No machine leaves before the first has saved, so a bad exit on one can end them all.
# shellcheck disable=SC2016 # each machine expands these for itself
srun --kill-on-bad-exit=1 bash -c 'exec casctl train --nnodes "$SLURM_NNODES" --node-rank "$SLURM_NODEID" \
  --rdzv-endpoint "$ENDPOINT" --rdzv-id "$SLURM_JOB_ID" "$@"' casctl "$@"
status=$?

# 143 is a run that SIGTERM stopped, saved. SLURM itself requeues a job that it pre-empts, and none that was cancelled.
if ((status == 143)) && [[ $(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T) == RUNNING ]]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
