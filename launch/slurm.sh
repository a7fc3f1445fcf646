#!/usr/bin/env bash
# sbatch --nodes 2 --ntasks-per-node 8 --gpus-per-node 8 --time 24:00:00 launch/slurm.sh CONFIG [key=value ...]
# Ten minutes before the time limit it saves, stops and requeues itself. The next start resumes.
# Slurm's own default is one core and little memory for each rank. Options given to sbatch override those below.
#SBATCH --job-name=farspan
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --signal=B:USR1@600
#SBATCH --open-mode=append
set -uo pipefail
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
if [[ ${SLURM_JOB_NUM_NODES:-} == 1 ]]; then
    MASTER_ADDR=127.0.0.1  # so that the ranks listen on loopback alone
fi
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
cores=${SLURM_CPUS_PER_TASK:-1}
export SRUN_CPUS_PER_TASK=$cores OMP_NUM_THREADS=${OMP_NUM_THREADS:-$cores}  # some versions of srun do not inherit it

# One task is one rank, so signals reach the ranks with no launcher in between.
srun --kill-on-bad-exit=1 bash -c \
    'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS exec farspan train "$@"' rank "$@" &
job=$!
trap 'kill -USR1 "$job"; wait "$job"; scontrol requeue "$SLURM_JOB_ID"; exit' USR1
trap 'wait "$job"; exit' TERM  # cancelled or preempted: the ranks have the signal too, and are saving
wait "$job"
