#!/bin/bash
# Runs one rank in each task: sbatch --nodes=2 --ntasks-per-node=4 slurm-job.sh python train.py
set -euo pipefail

RANKLINK_ROOT=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export RANKLINK_ROOT

# shellcheck disable=SC2016 # Each task expands these for itself.
srun bash -c 'RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS \
  RANKLINK_JOB=slurm-$SLURM_JOB_ID.$SLURM_STEP_ID exec "$@"' rank "$@"
