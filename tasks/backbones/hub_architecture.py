"""The architecture of an `hf-hub:` backbone, as plain data that rebuilds it without a network."""

import json
from functools import cache
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache

from tasks.recipe import Architecture
from tasks.runtime.errors import InputError

HUB_PREFIX = "hf-hub:"
# The other keys of a configuration describe evaluation, or name files and addresses.
CONFIG_KEYS = "mean", "std", "input_size", "fixed_input_size", "num_classes", "first_conv", "classifier"


def fetch_hub_file(repository: str, name: str) -> Path:
    """Return the path of a file in the cache. Only a missing file causes a request."""
    repository, _, revision = repository.partition("@")
    cached_path = try_to_load_from_cache(repository, name, revision=revision or None)
    if isinstance(cached_path, str):
        return Path(cached_path)
    return Path(hf_hub_download(repository, name, revision=revision or None))


@cache
def read_hub_architecture(backbone: str) -> Architecture:
    repository = backbone.removeprefix(HUB_PREFIX)
    try:
        content = json.loads(fetch_hub_file(repository, "config.json").read_bytes())
    except Exception as error:  # The HTTP clients share no exception base class.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(
            f"Cannot read config.json of {backbone} ({cause}). Check the name. For a gated model, accept its "
            "terms and log in with `hf auth login`."
        ) from error
    if "architecture" not in content:
        raise InputError(f"{repository} is not a timm model. Register it with a plug-in instead.")
    config = content.get("pretrained_cfg", {}) | content
    return Architecture(
        name=content["architecture"],
        arguments=json.dumps(content.get("model_args") or {}),
        config=json.dumps({key: config[key] for key in CONFIG_KEYS if key in config}),
    )


def get_creation_options(architecture: Architecture) -> dict[str, Any]:
    """Return options for `timm.create_model`. A bundle is untrusted, so none names a file or an address."""
    config = json.loads(architecture.config)
    return dict(json.loads(architecture.arguments)) | {
        "pretrained_cfg": {key: config[key] for key in CONFIG_KEYS if key in config},
        "checkpoint_path": None,
        "cache_dir": None,
    }
