#!/bin/bash
# Trains ImageNet on two nodes of 8 GPUs: `sbatch examples/slurm.sbatch settings.root=s3://bucket/imagenet`.
# This script has not been run on SLURM. Submit it from a checkout on a shared disk, with the environment active.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
set -euo pipefail

# Each node keeps indexes and seek tables on its own disk.
export DALI_TORCH_CACHE=/tmp/$USER/dali_torch
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# A job that is queued again goes on from the checkpoint, on any number of nodes.
srun --cpus-per-task="$SLURM_CPUS_ON_NODE" torchrun --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node=gpu \
    --rdzv-backend=c10d --rdzv-endpoint="$head:29400" --rdzv-id="$SLURM_JOB_ID" \
    examples/train_imagenet.py settings.checkpoint="checkpoint-$SLURM_JOB_ID.pt" "$@"
