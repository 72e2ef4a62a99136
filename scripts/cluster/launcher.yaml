# A cluster on AWS that has spot workers only while a job needs them. No cloud has run this file.
#
#   pip wheel --no-deps --wheel-dir dist .
#   ray up scripts/cluster/launcher.yaml
#   ray dashboard scripts/cluster/launcher.yaml   # forwards port 8265, for submit.py
#
# Ray creates no role for nodes that name an instance profile, so make these two first:
#   raylance-worker   may list, read, write and delete in the bucket.
#   raylance-head     may do that too, and starts the workers: it needs AmazonEC2FullAccess, and
#                     iam:PassRole for the role of raylance-worker.
#
# `ray up` copies this machine's token (~/.ray/auth_token, made if there is none) to every node, so
# submit.py finds it here. Install the same Ray here as in the image.
cluster_name: raylance
max_workers: 16
idle_timeout_minutes: 2

provider:
  type: aws
  region: us-west-2  # the bucket's
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py311-cpu
  container_name: ray

head_node_type: head
available_node_types:
  # On demand, since the driver and both actors live here.
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      IamInstanceProfile: {Name: raylance-head}
  spot:
    min_workers: 0
    max_workers: 16
    resources: {}
    node_config:
      InstanceType: m6i.4xlarge
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: raylance-worker}
      # For the image, Ray's spilled objects, and files on their way to the bucket.
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 256, VolumeType: gp3}}]

file_mounts:
  /tmp/wheels: dist
setup_commands:
  # The autoscaler's boto3 must match the botocore that raylance gets.
  - pip install /tmp/wheels/raylance-*.whl boto3
worker_setup_commands:
  - raylance precompile
