#!/bin/bash
# Runs one rank in each task: sbatch --nodes=2 --ntasks-per-node=4 slurm-job.sh python train.py
exec srun "$@"
