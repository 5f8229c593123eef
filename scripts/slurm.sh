#!/bin/bash
# sbatch scripts/slurm.sh algo=appo env=pong run_dir=/shared/runs/pong
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=USR1@60

srun voltrl train strategy=ddp num_nodes="$SLURM_NNODES" devices="$SLURM_NTASKS_PER_NODE" "$@"
status=$?
# 128 + SIGUSR1: the time was nearly up, and the run has saved.
if [ "$status" -eq 138 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
