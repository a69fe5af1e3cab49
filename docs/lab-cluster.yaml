# A lab's own Linux machines, over ssh. docs/cluster.md has the steps.
# Set the addresses, the user and the key. Then, from the root of the checkout:
#   ray up docs/lab-cluster.yaml --disable-usage-stats
cluster_name: ensemble-search-lab
auth_mode: token

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]

auth:
  ssh_user: you
  ssh_private_key: ~/.ssh/ensemble-search  # Ray copies it to the head, so make one for this alone.

# Named one by one, because Ray reads every file under a mount, excluded or not: .venv, runs and data too.
file_mounts:
  ~/ensemble-search/search: search
  ~/ensemble-search/ensemble: ensemble
  ~/ensemble-search/tasks: tasks
  ~/ensemble-search/pyproject.toml: pyproject.toml
  ~/ensemble-search/README.md: README.md
  ~/ensemble-search/LICENSE: LICENSE
  ~/ensemble-search/.python-version: .python-version
  ~/ensemble-search/install-node.sh: docs/install-node.sh
rsync_exclude: [__pycache__]
cluster_synced_files: [~/ensemble-search/pins]  # The head's versions, for the workers to install.

head_setup_commands:
  - bash ~/ensemble-search/install-node.sh head
worker_setup_commands:
  - bash ~/ensemble-search/install-node.sh worker

# To train on the head too, remove --num-cpus and --num-gpus.
# Ray's newer autoscaler starts no workers on machines that are listed by address.
# With statistics off, Ray still reports that they are off, unless it has nowhere to report to.
# Without "TPU": 0, Ray may take a device for a TPU and ask a cloud's metadata address about it.
head_start_ray_commands:
  - ray stop
  - >-
    RAY_enable_autoscaler_v2=0 RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled:
    ray start --head --port=6379 --include-dashboard=false --autoscaling-config=~/ray_bootstrap_config.yaml
    --num-cpus=0 --num-gpus=0 --resources='{"TPU": 0}'
# After `ray down` a worker misses the head and leaves, but its log monitor would stay for ever.
worker_start_ray_commands:
  - ray stop
  - >-
    ray start --address=$RAY_HEAD_IP:6379 --include-log-monitor=false --resources='{"TPU": 0}'
