#!/usr/bin/env bash
# With the project's environment active, at a path that every node sees:
#   sbatch --nodes=4 docs/slurm-many-nodes.sbatch DATA --out RUN [any other flags of search.run]
# Two minutes before the time limit the run is stopped. Submit the same command to resume it.
#SBATCH --job-name=ensemble-search
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --gpus-per-node=1
#SBATCH --mem=32G
#SBATCH --time=2:00:00
#SBATCH --signal=B:TERM@120
set -euo pipefail

# The token travels in the environment, which other users cannot read, unlike a command line.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled:
unset RAY_ADDRESS

# Starts this node's Ray in the background, within the job's limits and on ports that the system chooses.
start_ray() {
  export CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES-}  # Left unset in a job without GPUs, it means all.
  local megabytes=${SLURM_MEM_PER_NODE:-$((${SLURM_MEM_PER_CPU:-0} * SLURM_CPUS_PER_TASK))} memory=()
  if ((megabytes)); then
    memory=(--memory=$((megabytes * 2**20 * 7 / 10)) --object-store-memory=$((megabytes * 2**20 * 3 / 10)))
  fi

  mkdir -p "${TMPDIR:-/tmp}"
  scratch=$(mktemp -d)
  short=/tmp/ray-$SLURM_JOB_ID-${scratch##*.}  # Under a long $TMPDIR, Ray's sockets would not fit.
  trap stop_ray EXIT
  ln -s "$scratch" "$short"

  # Ray asks cloud metadata addresses where it is, unless this file is in its home and it has no TPU.
  echo '{}' > "$scratch/ray_bootstrap_config.yaml"
  HOME=$scratch ray start "$@" --block --temp-dir="$short" --resources='{"TPU": 0}' \
    --num-cpus="$SLURM_CPUS_PER_TASK" "${memory[@]}" \
    --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0 > /dev/null &
  ray=$!
}

# By process id. `ray stop` would also end the Ray of your other jobs on the node.
stop_ray() {
  kill "${ray-}" 2> /dev/null || true
  wait
  rm -rf "$scratch" "$short"
}

start_ray --head --port=0 --include-dashboard=false
until [[ -s $scratch/ray_current_cluster ]]; do
  kill -0 "$ray" 2> /dev/null || { echo "Ray did not start on $SLURMD_NODENAME." >&2; exit 1; }
  sleep 1
done
address=$(< "$scratch/ray_current_cluster")

# The search begins at once, and uses the other nodes as they join. It outlives one that fails.
# They stay until their input closes: a signal to srun would kill them before they had tidied up.
if ((others = SLURM_JOB_NUM_NODES - 1)); then
  exec 9> >(srun --nodes="$others" --ntasks="$others" --exclude="$SLURMD_NODENAME" --export=ALL \
    --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait=0 \
    bash -euc "$(declare -f start_ray stop_ray); start_ray --address=$address; cat")
  workers=$!
  trap 'exec 9>&-; wait "$workers" || true; stop_ray' EXIT
fi

python -m search.run "$@" --address "$address" 9>&- &
driver=$!
trap 'kill "$driver"; wait "$driver" || true; exit 143' TERM
wait "$driver"
