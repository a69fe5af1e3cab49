"""cluster.yaml, unchanged, through `ray up` and `ray down` against moto. The steps over ssh are recorded."""

import json
import socket
import tempfile
from pathlib import Path
from types import SimpleNamespace

import boto3
import pytest
from click import ClickException
from moto.core import DEFAULT_ACCOUNT_ID
from moto.ec2.models.instance_types import InstanceTypeBackend
from moto.server import ThreadedMotoServer
from moto.ssm.models import Parameter, ssm_backends

from search.execution.ray.session import PRIVATE_RAY_ENVIRONMENT, RAY_ENVIRONMENT

CHECKOUT = Path(__file__).parents[4]
REGION = "us-west-2"
PARAMETER = "/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id"


@pytest.fixture
def ec2(tmp_path, monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    environment = RAY_ENVIRONMENT | PRIVATE_RAY_ENVIRONMENT
    environment |= {
        "HOME": str(tmp_path),
        "AWS_ENDPOINT_URL": "http://{}:{}".format(*server.get_host_and_port()),
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "MOTO_IAM_LOAD_MANAGED_POLICIES": "true",
        "MOTO_EC2_LOAD_DEFAULT_AMIS": "false",
        "MOTO_ENABLE_AMI_VALIDATION": "true",
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("moto.settings.ENABLE_AMI_VALIDATION", True)  # The variable is read at import.
    # Listing all of EC2's instance types takes 3 s for each command.
    instance_types = [
        entry
        for entry in InstanceTypeBackend.instance_types
        if entry["InstanceType"] in ("m7i.2xlarge", "g6.2xlarge")
    ]
    monkeypatch.setattr(InstanceTypeBackend, "instance_types", instance_types)
    monkeypatch.setattr(boto3, "DEFAULT_SESSION", None)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.chdir(CHECKOUT)
    resolve_address = socket.getaddrinfo

    def resolve_loopback(host, *arguments, **options):
        assert host == "127.0.0.1"
        return resolve_address(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback)
    yield boto3.resource("ec2", REGION)
    server.stop()


@pytest.fixture
def launcher(ec2, monkeypatch):
    """Return Ray's commands. `up` returns the configuration that the head would receive."""
    from ray.autoscaler._private import commands
    from ray.autoscaler._private.aws import config as aws_config

    head_configs = []

    def record_update(*, file_mounts, **_):
        head_configs.append(json.loads(Path(file_mounts["~/ray_bootstrap_config.yaml"]).read_text()))
        return SimpleNamespace(start=lambda: None, join=lambda: None, exitcode=0)

    monkeypatch.setattr(commands, "NodeUpdaterThread", record_update)
    monkeypatch.setattr(commands, "exec_cluster", lambda *_, **__: None)
    monkeypatch.setattr(commands, "POLL_INTERVAL", 0)
    monkeypatch.setattr(aws_config, "time", SimpleNamespace(sleep=lambda _: None))  # IAM's propagation.

    def start_cluster():
        commands.create_or_update_cluster(
            "cluster.yaml", None, None, no_restart=False, restart_only=False, yes=True, no_config_cache=True
        )
        return head_configs[-1]

    def stop_cluster():
        commands.teardown_cluster("cluster.yaml", True, False, None, False)

    return SimpleNamespace(up=start_cluster, down=stop_cluster)


def publish_image(ec2, name):
    """Register an image, and make it the value of AWS's public parameter, which the API cannot write."""
    image_id = ec2.register_image(Name=name).id
    parameter = Parameter(DEFAULT_ACCOUNT_ID, PARAMETER, image_id, "String", None, None, None, 0, 1, "text")
    ssm_backends[DEFAULT_ACCOUNT_ID][REGION]._parameters[PARAMETER] = [parameter]
    return image_id


def list_instances(ec2):
    return list(ec2.instances.filter(Filters=[{"Name": "instance-state-name", "Values": ["running"]}]))


def test_cluster_yaml_launches_without_an_edit(ec2, launcher):
    from ray.autoscaler._private.providers import _get_node_provider
    from ray.autoscaler._private.util import validate_config
    from ray.autoscaler.tags import TAG_RAY_NODE_KIND, TAG_RAY_USER_NODE_TYPE

    with pytest.raises(ClickException, match=f"{PARAMETER} cannot be read in {REGION} .ParameterNotFound"):
        launcher.up()
    assert not list_instances(ec2)

    image_id = publish_image(ec2, "first")
    config = launcher.up()
    (head,) = list_instances(ec2)
    assert (head.image_id, head.instance_type) == (image_id, "m7i.2xlarge")
    rules = ec2.SecurityGroup(head.security_groups[0]["GroupId"]).ip_permissions
    assert [(rule["FromPort"], rule["ToPort"]) for rule in rules if rule["IpRanges"]] == [(22, 22)]

    # The head's autoscaler needs neither SSM nor this project's provider.
    validate_config(config)
    assert config["provider"]["type"] == "aws"
    assert "resolve:ssm" not in json.dumps(config)
    _get_node_provider(config["provider"], config["cluster_name"]).create_node(
        config["available_node_types"]["gpu"]["node_config"],
        {TAG_RAY_NODE_KIND: "worker", TAG_RAY_USER_NODE_TYPE: "gpu"},
        1,
    )
    (worker,) = set(list_instances(ec2)) - {head}
    assert (worker.image_id, worker.instance_type) == (image_id, "g6.2xlarge")
    assert worker.instance_lifecycle == "spot"

    # A newer image must not replace the head, whose disk holds the runs.
    newer_image_id = publish_image(ec2, "second")
    launcher.up()
    assert set(list_instances(ec2)) == {head, worker}

    launcher.down()
    assert not list_instances(ec2)
    launcher.up()
    assert [instance.image_id for instance in list_instances(ec2)] == [newer_image_id]
