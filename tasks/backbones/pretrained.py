"""Backbone names, and their pretrained weights as NumPy arrays that can be sent to a worker."""

import difflib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import cast

import numpy as np
import timm
import torch
import torchvision
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError
from numpy.typing import NDArray
from torch import Tensor, nn

from tasks.backbones.hub_architecture import HUB_PREFIX, fetch_hub_file, read_hub_architecture
from tasks.backbones.names import SHORT_NAMES, STATISTICS_BACKBONE, get_timm_name
from tasks.runtime.errors import InputError

type Weights = dict[str, NDArray[np.generic]]

TORCHVISION_BACKBONES = ("googlenet", "alexnet")
CUSTOM_BACKBONES: dict[str, Callable[[], nn.Module]] = {}  # From `tasks.plugins.register_backbone`.


def has_stages(backbone: str) -> bool:
    """Return whether stages can be dropped or pooled, which needs a timm model."""
    return backbone not in (*TORCHVISION_BACKBONES, STATISTICS_BACKBONE, *CUSTOM_BACKBONES)


@cache
def _list_timm_names() -> frozenset[str]:
    return frozenset([*timm.list_models(), *timm.list_pretrained()])


def _list_short_names() -> list[str]:
    return [*SHORT_NAMES, *TORCHVISION_BACKBONES, STATISTICS_BACKBONE, *CUSTOM_BACKBONES]


def is_known_backbone(backbone: str) -> bool:
    return (
        backbone in _list_short_names() or backbone.startswith(HUB_PREFIX) or backbone in _list_timm_names()
    )


def check_backbone(backbone: str) -> None:
    if not is_known_backbone(backbone):
        suggestions = difflib.get_close_matches(
            backbone.lower(), [*_list_short_names(), *_list_timm_names()], n=1
        )
        raise InputError(
            f"Unknown backbone {backbone!r}. {f'Did you mean {suggestions[0]!r}? ' if suggestions else ''}"
            f"Choose from {', '.join(_list_short_names())} or any timm model, also as {HUB_PREFIX}OWNER/NAME."
        )


def convert_to_half(state: dict[str, Tensor]) -> Weights:
    """Return `state` as float16 arrays, except vectors: they are small, and a variance can overflow."""
    return {
        name: (value.half() if value.is_floating_point() and value.ndim > 1 else value)
        .detach()
        .to("cpu", memory_format=torch.contiguous_format, copy=True)
        .numpy()
        for name, value in state.items()
    }


def read_weights(path: Path) -> Weights:
    """Read a safetensors file or a PyTorch state dict, without executing any pickled code."""
    if not path.is_file():
        raise InputError(f"The weights file {path} does not exist.")
    try:
        state = timm.models.load_state_dict(str(path), weights_only=True)
    except PermissionError:
        raise
    except Exception as error:  # Unpickling arbitrary bytes raises arbitrary exception types.
        raise InputError(
            f"{path} is neither a .safetensors file nor a state dict saved by PyTorch 1.6 or later."
        ) from error
    tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    if not tensors:  # An empty state dict would mean random initialization.
        raise InputError(
            f"{path} has no tensors at its top level or under 'state_dict' or 'model'; "
            f"its keys are {list(state)[:5]}. Save model.state_dict() instead."
        )
    if "visual.class_embedding" in tensors:  # Of a CLIP model, timm reads only the image encoder.
        tensors = {name: tensor for name, tensor in tensors.items() if name.startswith("visual.")}
    weights: Weights = {}
    for name, tensor in tensors.items():
        try:
            weights[name] = _convert_tensor(tensor)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"Cannot use the tensor {name!r} in {path}: {error}") from error
    return weights


def _convert_tensor(tensor: Tensor) -> NDArray[np.generic]:
    if tensor.is_complex() or tensor.is_quantized or tensor.is_meta or tensor.layout != torch.strided:
        raise TypeError("it is complex, quantized, sparse or without data; expected dense real values.")
    if tensor.is_floating_point() and tensor.dtype != torch.float16:
        tensor = tensor.float()  # NumPy has no bfloat16 or float8.
    array = convert_to_half({"tensor": tensor})["tensor"]
    if not np.isfinite(cast(NDArray[np.number], array)).all():
        raise ValueError(f"it has values that are NaN or outside the range of {array.dtype}.")
    return array


def download_weights(backbone: str) -> Weights:
    """Return the pretrained weights of `backbone` from the cache, downloading them if necessary."""
    if backbone == STATISTICS_BACKBONE:
        return {}
    if backbone in CUSTOM_BACKBONES:
        return _create_custom_weights(backbone)
    try:
        path = (
            _download_torchvision_file(backbone)
            if backbone in TORCHVISION_BACKBONES
            else _download_hub_file(backbone)
        )
    except Exception as error:  # The HTTP clients, Xet and header parsing share no exception base class.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        hint = ""
        if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403):
            hint = (
                "If the model is gated, accept its terms on its Hugging Face page, "
                "and log in with `hf auth login` or set HF_TOKEN. "
            )
        elif isinstance(error, OverflowError):  # Socket polling takes at most 2**31 milliseconds.
            hint = "Unset HF_HUB_ETAG_TIMEOUT and HF_HUB_DOWNLOAD_TIMEOUT, or set them below 2000000 s. "
        raise InputError(
            f"The pretrained weights of {backbone} could not be downloaded ({cause}). {hint}"
            f"Try again, or download them on another machine and pass them with --weights {backbone}=FILE."
        ) from error
    try:
        return read_weights(path)
    except InputError as error:
        raise InputError(
            f"The cached weights of {backbone} are damaged. Delete {path.resolve()} to download them again. "
            f"{error}"
        ) from error


def _create_custom_weights(backbone: str) -> Weights:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # A resumed run must get the same random weights.
        try:
            return convert_to_half(CUSTOM_BACKBONES[backbone]().state_dict())
        except Exception as error:  # The user's code can raise any type.
            raise InputError(
                f"The plug-in cannot create {backbone}: {type(error).__name__}: {error}"
            ) from error


def _download_torchvision_file(backbone: str) -> Path:
    url: str = torchvision.models.get_model_weights(backbone)["DEFAULT"].url
    path = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        # The name ends in a prefix of the SHA-256. Without that check, a truncated transfer is cached.
        torch.hub.download_url_to_file(url, str(path), hash_prefix=path.stem.rpartition("-")[2])
    return path


def _download_hub_file(backbone: str) -> Path:
    if backbone.startswith(HUB_PREFIX):
        read_hub_architecture(backbone)
        try:
            return fetch_hub_file(backbone.removeprefix(HUB_PREFIX), "model.safetensors")
        except EntryNotFoundError:
            return fetch_hub_file(backbone.removeprefix(HUB_PREFIX), "pytorch_model.bin")
    config = timm.models.get_pretrained_cfg(get_timm_name(backbone))
    if config is None or not config.hf_hub_id:
        raise FileNotFoundError("timm names no weights for it on the Hugging Face Hub")
    # The repositories of OpenAI's CLIP models have safetensors only in OpenCLIP's layout.
    default_name = "open_clip_model.safetensors" if config.tag == "openai" else "model.safetensors"
    return fetch_hub_file(config.hf_hub_id, config.hf_hub_filename or default_name)
