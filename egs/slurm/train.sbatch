#!/usr/bin/env bash
# sbatch egs/slurm/train.sbatch solver=musicgen dset=/shared/songs cache.path=/shared/cache
#SBATCH --job-name=audiotrain
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# One task for each GPU. Five minutes before the time is up Slurm signals them, and they save and exit with 138.
srun --kill-on-bad-exit=0 python -m audiotrain deadlock.use=true "$@"
code=$?
if [ "$code" -eq 138 ]; then
  scontrol requeue "$SLURM_JOB_ID"  # The same command carries on.
fi
exit "$code"
