"""The provider of cluster.yaml: Ray's own for AWS, with `ImageId: resolve:ssm:PARAMETER` resolved at launch.

EC2 accepts that form too, but the head launches the workers, and its role may not read SSM. The head
receives plain image ids and Ray's own provider, so this module runs only where `ray up` does.
"""

from copy import deepcopy
from typing import Any

import boto3
from botocore.exceptions import ClientError
from click import ClickException
from ray.autoscaler._private.aws.node_provider import AWSNodeProvider
from ray.autoscaler._private.util import fillout_defaults
from ray.autoscaler.tags import TAG_RAY_USER_NODE_TYPE

_SSM_PREFIX = "resolve:ssm:"

type Config = dict[str, Any]


class AwsLauncher(AWSNodeProvider):
    @staticmethod
    def bootstrap_config(cluster_config: Config) -> Config:
        config = deepcopy(cluster_config)
        config["provider"]["type"] = "aws"
        del config["provider"]["module"]
        config = fillout_defaults(config)
        provider = AWSNodeProvider(config["provider"], config["cluster_name"])
        for name, node_type in config["available_node_types"].items():
            node_config = node_type["node_config"]
            if (image := node_config.get("ImageId", "")).startswith(_SSM_PREFIX):
                node_config["ImageId"] = _find_running_image(provider, name) or _read_parameter(
                    image.removeprefix(_SSM_PREFIX), config["provider"]["region"]
                )
        bootstrapped: Config = AWSNodeProvider.bootstrap_config(config)
        return bootstrapped


def _find_running_image(provider: AWSNodeProvider, node_type: str) -> str | None:
    """Return the image of a running node of `node_type`.

    Ray replaces a node whose image differs from the configured one, which would delete the head's runs.
    """
    node_ids = provider.non_terminated_nodes({TAG_RAY_USER_NODE_TYPE: node_type})
    return provider.cached_nodes[node_ids[0]].image_id if node_ids else None


def _read_parameter(name: str, region: str) -> str:
    try:
        return str(boto3.client("ssm", region).get_parameter(Name=name)["Parameter"]["Value"])
    except ClientError as error:
        raise ClickException(
            f"The SSM parameter {name} cannot be read in {region} ({error.response['Error']['Code']}). "
            "Allow ssm:GetParameter for your credentials, or set ImageId to the id of an image."
        ) from error
