#!/bin/bash
# Submit from this directory, on a filesystem that all nodes share:
#
#   sbatch train.sbatch
#   recorders describe slurm://JOB_ID
#   recorders report runs/slurm-CLUSTER-JOB_ID
#
# No rank and no run name are configured. After a requeue the job goes on as the same run.
#SBATCH --job-name=regression
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=2
#SBATCH --requeue
#SBATCH --open-mode=append

# The batch script runs on the job's first node.
srun torchrun --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="${WORKERS_PER_NODE:-2}" \
    --rdzv-backend=c10d --rdzv-endpoint="$SLURMD_NODENAME:$((20000 + SLURM_JOB_ID % 10000))" \
    train.py "$@"
