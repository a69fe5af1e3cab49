# A CPU head and up to 8 spot GPU workers on AWS. docs/cluster.md has the steps.
# Run `ray up cluster.yaml` from the root of the checkout. It is tested against a simulated AWS only.
cluster_name: ensemble-search
max_workers: 8
idle_timeout_minutes: 5
auth_mode: token

# Ray's own security group admits ssh from anywhere, and all else only from the cluster's nodes.
provider:
  type: external
  module: search.execution.ray.aws_launcher.AwsLauncher  # Ray's AWS provider, which also looks up ImageId.
  region: us-west-2
  cache_stopped_nodes: false  # Or `ray down` only stops the head, and its disk goes on costing.

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  # With no IamInstanceProfile, Ray gives the head a role with full access to EC2 and S3, and workers none.
  head:
    resources: {CPU: 0}  # It never trains. It holds the data, selects, and classifies the test set.
    node_config:
      InstanceType: m7i.2xlarge
      # The region's current Deep Learning Base AMI, which has NVIDIA's driver. An image id works too.
      ImageId: &image
        resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 300, VolumeType: gp3, Encrypted: true, DeleteOnTermination: true}
  gpu:
    min_workers: 0
    resources: {CPU: 8, GPU: 1}  # Those of the instance type. Change them together.
    node_config:
      InstanceType: g6.2xlarge  # One L4 with 24 GB.
      ImageId: *image
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 150, VolumeType: gp3, Encrypted: true, DeleteOnTermination: true}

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

setup_commands:
  - >-
    python3 -m pip --version ||
    (sudo apt-get update && sudo apt-get -o DPkg::Lock::Timeout=600 install -y python3-pip)
head_setup_commands:
  - bash ~/ensemble-search/install-node.sh head boto3
worker_setup_commands:
  - bash ~/ensemble-search/install-node.sh worker

# With statistics off, Ray still reports that they are off, unless it has nowhere to report to.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled:
    ray start --head --port=6379 --include-dashboard=false --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
