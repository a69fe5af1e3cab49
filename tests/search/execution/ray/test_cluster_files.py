"""Offline checks of the cluster files. test_aws_launcher.py and `make test-cluster` launch them."""

import json
import tomllib
from pathlib import Path

import botocore.loaders
import botocore.model
import botocore.validate
import pytest
import yaml

from search.execution.ray.session import PRIVATE_RAY_ENVIRONMENT, RAY_ENVIRONMENT

CHECKOUT = Path(__file__).parents[4]
AWS_CONFIG = "cluster.yaml"
LAB_CONFIG = "docs/lab-cluster.yaml"
for_each_config = pytest.mark.parametrize("file", [AWS_CONFIG, LAB_CONFIG])


@pytest.fixture
def config(file, monkeypatch):
    """The cluster configuration with Ray's defaults applied, as `ray up` uses it."""

    def fail_on_connection(*arguments):
        pytest.fail(f"Checking {file} tried to contact {arguments[-1]}.")

    monkeypatch.setattr("socket.socket.connect", fail_on_connection)
    monkeypatch.setattr("socket.getaddrinfo", lambda host, *_, **__: fail_on_connection(host))
    for name, value in (RAY_ENVIRONMENT | PRIVATE_RAY_ENVIRONMENT).items():  # This may be Ray's first import.
        monkeypatch.setenv(name, value)
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(yaml.safe_load((CHECKOUT / file).read_text()))
    validate_config(config)
    return config


@for_each_config
def test_the_file_mounts_are_exactly_the_build_inputs(config):
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    metadata_files = project["project"]["readme"], *project["project"]["license-files"]
    sources = {*packages, *metadata_files, "pyproject.toml", ".python-version", "docs/install-node.sh"}
    assert config["file_mounts"] == {f"~/ensemble-search/{Path(source).name}": source for source in sources}
    assert all((CHECKOUT / source).exists() for source in sources)


@for_each_config
def test_workers_install_the_head_versions_instead_of_nightly_ray(config):
    assert "install-node.sh head" in config["head_setup_commands"][-1]
    assert config["worker_setup_commands"][-1].endswith("install-node.sh worker")
    assert config["cluster_synced_files"] == ["~/ensemble-search/pins"]
    assert "pip install" not in json.dumps(config)


@for_each_config
def test_the_head_requires_a_token_and_disables_dashboard_and_usage_stats(config):
    assert config["auth_mode"] == "token"
    assert "RAY_AUTH" not in json.dumps(config)
    start_arguments = config["head_start_ray_commands"][-1].split()
    assert {"RAY_USAGE_STATS_ENABLED=0", "RAY_USAGE_STATS_REPORT_URL=disabled:"} <= {*start_arguments}
    assert {"--include-dashboard=false", "--autoscaling-config=~/ray_bootstrap_config.yaml"} <= {
        *start_arguments
    }


@pytest.mark.parametrize("file", [AWS_CONFIG])
class TestAws:
    def test_only_spot_gpu_workers_train_and_they_scale_to_zero(self, config):
        head = config["available_node_types"].pop(config["head_node_type"])
        (worker,) = config["available_node_types"].values()
        assert head["resources"] == {"CPU": 0}
        assert "InstanceMarketOptions" not in head["node_config"]
        assert worker["node_config"]["InstanceMarketOptions"] == {"MarketType": "spot"}
        assert worker["resources"]["GPU"] >= 1
        assert worker["min_workers"] == 0 < worker["max_workers"]
        assert config["provider"]["cache_stopped_nodes"] is False

    def test_the_head_has_boto3_and_the_default_role_with_s3_access(self, config):
        assert "boto3" in config["head_setup_commands"][-1].split()
        assert "IamInstanceProfile" not in json.dumps(config)

    def test_node_configs_match_the_ec2_schema(self, config):
        ec2 = botocore.model.ServiceModel(botocore.loaders.Loader().load_service_model("ec2", "service-2"))
        request = ec2.operation_model("RunInstances").input_shape
        for node in config["available_node_types"].values():
            fields = node["node_config"]
            botocore.validate.validate_parameters(fields | {"MinCount": 1, "MaxCount": 1}, request)
            assert fields["InstanceType"] in request.members["InstanceType"].enum
