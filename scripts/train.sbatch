#!/bin/bash
# From the project's folder:  sbatch --nodes=2 --gpus-per-node=4 scripts/train.sbatch experiment=vae
# Options before the script's name replace those below. Those after it go to train.py. See docs/clusters.md.
#SBATCH --job-name=lockstep
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append

# In a job array, one task's SLURM_JOB_ID is also the whole array's. The form 123_4 names this task alone.
id=$SLURM_JOB_ID
if [[ $SLURM_ARRAY_JOB_ID ]]; then id=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID; fi

# The time limit is near. Pass the signal to the tasks, which save and exit.
warned=
trap 'warned=1; scancel --signal=USR1 "$id"' USR1
# The tasks get their own SIGTERM. The job must last until they have saved.
trap : TERM

# The tasks sign what they send each other with this.
export LOCKSTEP_SECRET=${LOCKSTEP_SECRET:-$(head -c 30 /dev/urandom | base64)}

# A requeued job keeps its id, and so its folder. Some versions of srun do not inherit --cpus-per-task.
srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" "${PYTHON:-.venv/bin/python}" train.py \
    trainer.num_nodes="$SLURM_JOB_NUM_NODES" trainer.gpus=-1 output_dir="outputs/slurm-$SLURM_JOB_ID" resume=true "$@" &
step=$!

# bash runs a trap only while it waits for a background command, and the trap cuts that wait short.
while kill -0 "$step" 2>/dev/null; do wait "$step"; done
wait "$step"
status=$?

# SLURM does not requeue a job that ends by itself within a pre-emption's grace time. A cancelled job is not RUNNING.
job=$(scontrol show job "$id")
if ((status > 128)) && [[ $job == *JobState=RUNNING* && ($warned || $job =~ PreemptTime=[0-9]) ]]; then
    scontrol requeue "$id"
fi
exit "$status"
