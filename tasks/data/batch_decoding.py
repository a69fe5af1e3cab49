"""Decoding many samples in parallel, through a spool that bounds the memory."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tasks.data.metadata import SampleMetadata, find_format_mismatches, read_sample
from tasks.data.resize import Shape
from tasks.data.sample_cache import DecodingResult, SampleCache
from tasks.discovery.sample import Sample
from tasks.discovery.scan import Manifest
from tasks.formats.encoding import Encoding
from tasks.formats.pixels import Pixels
from tasks.io.spool import ArrayHandle, Spool, concatenate_out_of_core
from tasks.runtime.errors import InputError
from tasks.runtime.parallel import map_in_processes


class DecodedSample(NamedTuple):
    sample: Sample
    metadata: SampleMetadata
    handles: list[ArrayHandle]  # one per shape


def _read_samples(
    samples: Sequence[Sample], shapes: list[Shape], cache: SampleCache | None = None
) -> Iterator[DecodingResult]:
    if images := [sample.image for sample in samples if sample.image]:
        return map(partial(read_sample, shapes), images)
    files = [list(map(str, sample.files)) for sample in samples]
    return (
        cache.read_samples(shapes, files) if cache else map_in_processes(partial(read_sample, shapes), files)
    )


def decode_samples(
    manifest: Manifest,
    shapes: list[Shape],
    reference_encoding: Encoding | None,
    spool: Spool,
    cache: SampleCache | None,
) -> tuple[list[DecodedSample], list[str]]:
    """Decode the samples into `spool`, and return the valid ones and the problems."""
    problems = list(manifest.diagnostics.problems)
    decoded_samples = []
    for sample, result in zip(manifest.samples, _read_samples(manifest.samples, shapes, cache), strict=True):
        if isinstance(result, str):
            problems += result.splitlines()
        else:
            decoded_samples.append(DecodedSample(sample, result[0], list(map(spool.write_array, result[1]))))
    if not decoded_samples:
        return [], problems

    has_inferred_frames = manifest.diagnostics.has_inferred_frames and reference_encoding is None
    if has_inferred_frames:
        ambiguous_samples = [
            sample
            for sample, metadata, _ in decoded_samples
            if sample.is_directory
            and (metadata.has_discarded_color or metadata.format.frame_count > len(sample.files))
        ]
        problems += [
            f"{sample.display_path} contains colour images or stacks, which may be one sample's frames or "
            "separate images. Pass --subfolders frames or --subfolders images."
            for sample in ambiguous_samples[:1]
        ]
    mismatches = find_format_mismatches(
        [entry.metadata.format for entry in decoded_samples], reference_encoding
    )
    has_directories = any(sample.is_directory for sample in manifest.samples) and reference_encoding is None
    hint = " For subdirectories of separate images, pass --subfolders images." if has_directories else ""
    problems += [
        f"{decoded_samples[index].sample.display_path} {message}{hint}"
        for index, message in mismatches.items()
    ]
    return [entry for index, entry in enumerate(decoded_samples) if index not in mismatches], problems


def concatenate_stacks(spool: Spool, handles: Sequence[ArrayHandle], frame_count: int) -> Pixels:
    """Return (samples, frames, size, size). The single frame of a grey image is repeated."""
    dtype = np.result_type(*{handle.dtype for handle in handles})
    shape = (1, frame_count, *handles[0].shape[1:])
    parts = (np.broadcast_to(spool.read_array(handle).astype(dtype, copy=False), shape) for handle in handles)
    return concatenate_out_of_core(parts, len(handles))


def decode_again(samples: Sequence[Sample], digests: Sequence[str], shape: Shape, frame_count: int) -> Pixels:
    """Return the stacks of `samples` in another shape, or raise InputError if their pixels have changed."""
    with Spool() as spool:
        handles = []
        for sample, digest, result in zip(samples, digests, _read_samples(samples, [shape]), strict=True):
            if isinstance(result, str) or result[0].digest != digest:
                raise InputError(
                    f"{sample.display_path} has changed or vanished since the command started. "
                    "Repeat the command."
                )
            handles.append(spool.write_array(result[1][0]))
        return concatenate_stacks(spool, handles, frame_count)
