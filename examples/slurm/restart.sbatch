#!/bin/bash
# Runs a command on each node, and after a failure does what `recorders verdict` says: it submits
# the job again, submits it again without a faulty node, or stops.
#
#   sbatch restart.sbatch torchrun --nproc-per-node=8 train.py
#
# Submit from a filesystem that all nodes share. Put sbatch's options below and not on its command
# line, because the next job gets only these.
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=2
# Slurm itself restarts the job after a preemption, or when a node goes down.
#SBATCH --requeue
#SBATCH --open-mode=append

# The next job inherits these, so all the jobs are attempts of one run.
export RECORDERS_DIR=${RECORDERS_DIR:-$PWD/runs}
export RECORDERS_RUN=${RECORDERS_RUN:-$SLURM_JOB_NAME-$SLURM_JOB_ID}
export RESTARTS_LEFT=${RESTARTS_LEFT:-20}
export EXCLUDED_NODES=${EXCLUDED_NODES:-}

# torchrun reads these in place of its flags. The batch script runs on the job's first node.
PET_NNODES=$SLURM_JOB_NUM_NODES PET_RDZV_BACKEND=c10d \
    PET_RDZV_ENDPOINT=$SLURMD_NODENAME:$((20000 + SLURM_JOB_ID % 10000)) \
    srun --kill-on-bad-exit recorders run -- "$@" && exit 0

recorders verdict "$RECORDERS_DIR/$RECORDERS_RUN"
faulty=$(recorders verdict "$RECORDERS_DIR/$RECORDERS_RUN" --hosts)
case $? in
    3) echo "Stopping, because a restart will not help."; exit 1 ;;
    4) EXCLUDED_NODES=${EXCLUDED_NODES:+$EXCLUDED_NODES,}$faulty ;;
esac

if [ "$RESTARTS_LEFT" -le 0 ]; then
    echo "Stopping, because no restarts are left."
    exit 1
fi
RESTARTS_LEFT=$((RESTARTS_LEFT - 1))
# Slurm cannot change the excluded nodes of a job that is running, so this submits a new one.
sbatch --dependency="afterany:$SLURM_JOB_ID" ${EXCLUDED_NODES:+--exclude="$EXCLUDED_NODES"} "$0" "$@"
exit 1
