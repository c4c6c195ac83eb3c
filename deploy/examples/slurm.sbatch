#!/bin/bash
# NOT RUN ON A CLUSTER: the tests run this script with a stand-in for srun.
# usage: sbatch slurm.sbatch train.py [ARGUMENTS]
#
# With the offloadd service on the nodes, trainers use that. Without it, each node's ranks start a
# daemon inside this allocation, so --mem must cover what `offloadctl plan` says.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --mem=0
set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# A job with job= and resume= goes on from its last step when torchrun restarts the ranks.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" torchrun \
  --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${SLURM_GPUS_PER_NODE##*:}" --max-restarts 3 \
  --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$first_node:${MASTER_PORT:-29500}" \
  "$@"
