#!/usr/bin/env bash
# With the project's environment active:
#   sbatch docs/slurm-one-node.sbatch DATA --out RUN [any other flags of search.run]
# Two minutes before the time limit the run is stopped. Submit the same command to resume it.
#SBATCH --job-name=ensemble-search
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=8
#SBATCH --gpus-per-node=1
#SBATCH --mem=32G
#SBATCH --time=2:00:00
#SBATCH --signal=B:TERM@120
set -euo pipefail

export CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES-}  # Left unset in a job without GPUs, it means all.
unset RAY_ADDRESS

# The run starts a private Ray within the job's limits. Through `exec` it gets SLURM's signal.
exec python -m search.run "$@"
