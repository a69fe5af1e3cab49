"""A trial's weights file, which holds the network, its fitted heads and their candidate."""

import zlib
from pathlib import Path

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open

from tasks.recipe import Candidate
from tasks.runtime.errors import InputError

type Arrays = dict[str, NDArray[np.generic]]

_CHUNK_SIZE = 2**20


class DamagedCheckpointError(InputError):
    """A weights file is missing or corrupt, so its trial must be trained again."""


def get_trial_stem(name: str, fold: int) -> str:
    """Return the stem of the logits file and the weights file of a trial of the candidate `name`."""
    return f"{name}-fold{fold}"


def get_trial_weights_path(directory: Path, name: str, fold: int) -> Path:
    return directory / "weights" / f"{get_trial_stem(name, fold)}.safetensors"


def get_refit_weights_path(directory: Path, name: str) -> Path:
    """Return the path of the heads that the candidate `name` fitted on all folds."""
    return directory / "weights" / f"{name}-refit.safetensors"


def get_frozen_weights_path(directory: Path, candidate: Candidate) -> Path:
    """Return the path of a frozen backbone's weights, which all of its trials share."""
    return directory / "weights" / f"{candidate.backbone_stem}-pretrained{candidate.weights}.safetensors"


def serialize_checkpoint(candidate: Candidate, weights: Arrays) -> bytes:
    """Return the content of a weights file, with the CRC-32 of its tensor data in the metadata."""
    content = safetensors.numpy.save(weights, {"candidate": candidate.model_dump_json(), "crc32": "0" * 8})
    header_end = 8 + int.from_bytes(content[:8], "little")
    data = memoryview(content)[header_end:]
    return content[:header_end].replace(b'"crc32":"00000000"', b'"crc32":"%08x"' % zlib.crc32(data)) + data


def read_candidate(path: Path, *, verify: bool = True) -> Candidate:
    """Return the candidate in the header. With `verify`, also check the checksum, if the file has one."""
    problem = f"{path} is missing or damaged"
    remedy = "Run the search again to recreate it."
    try:
        with safe_open(path, "numpy") as checkpoint:
            metadata = checkpoint.metadata() or {}
    except (SafetensorError, FileNotFoundError) as error:
        raise DamagedCheckpointError(f"{problem}. {remedy}") from error
    if "candidate" not in metadata:
        raise DamagedCheckpointError(f"{problem}: its metadata has no 'candidate'. {remedy}")
    if verify and "crc32" in metadata and metadata["crc32"] != _compute_checksum(path):
        raise DamagedCheckpointError(f"{problem}: its checksum does not match. {remedy}")
    try:
        return Candidate.model_validate_json(metadata["candidate"])
    except ValidationError as error:
        first_error = error.errors()[0]
        field = ".".join(map(str, ("candidate", *first_error["loc"])))
        raise InputError(
            f"{path} has {field} = {first_error['input']!r}, which this version does not support "
            f"({first_error['msg']}). Upgrade ensemble-search, or restore the file."
        ) from error


def _compute_checksum(path: Path) -> str:
    checksum = 0
    with path.open("rb") as stream:
        stream.seek(8 + int.from_bytes(stream.read(8), "little"))
        while chunk := stream.read(_CHUNK_SIZE):
            checksum = zlib.crc32(chunk, checksum)
    return f"{checksum:08x}"


def read_prefixed_arrays(path: Path, prefix: str) -> Arrays:
    """Return the arrays named `prefix/name` of a file that `read_candidate` has verified."""
    with safe_open(path, "numpy") as checkpoint:
        keys = [key for key in checkpoint.keys() if key.startswith(f"{prefix}/")]  # noqa: SIM118
        return {key.removeprefix(f"{prefix}/"): checkpoint.get_tensor(key) for key in keys}


def read_checkpoint(path: Path) -> Arrays:
    """Return the arrays of a file that `read_candidate` has verified."""
    read_candidate(path, verify=False)
    return safetensors.numpy.load_file(path)
