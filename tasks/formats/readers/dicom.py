"""Reading DICOM images as physical values in which higher is brighter."""

import warnings
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from pydicom import Dataset, dcmread, uid
from pydicom.pixels.processing import apply_color_lut, apply_modality_lut

from tasks.formats.pixels import OpenImage, Pixels, normalize_dtype, normalize_physical_values
from tasks.formats.readers.dicom_codecs import select_decoder
from tasks.runtime.errors import InputError


@contextmanager
def open_file(path: Path) -> Generator[OpenImage]:
    """Read the header of `path` and yield the undecoded image."""
    # pydicom warns about each nonconforming element, which most scanners write.
    with warnings.catch_warnings(action="ignore"):
        # `force` accepts files without a preamble.
        dataset = dcmread(path, defer_size="64 KB", force=True)
        if not any(name in dataset for name in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
            raise InputError(
                f"{path} contains no DICOM image: it is a report, a plan or a damaged file. Remove it."
            )
        frame_count = int(dataset.get("NumberOfFrames") or 1)
        patient = str(dataset.get("PatientID") or "").strip() or None
        yield OpenImage(
            frame_count, dataset.Rows, dataset.Columns, lambda: _decode_frames(path, dataset), patient
        )


def _decode_frames(path: Path, dataset: Dataset) -> Pixels:
    if not dataset.file_meta.get("TransferSyntaxUID"):
        is_implicit, is_little_endian = dataset.original_encoding
        explicit_syntax = uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit else explicit_syntax
    values, properties = select_decoder(path, dataset).as_array(dataset)
    values = values.reshape(-1, dataset.Rows, dataset.Columns, int(properties["samples_per_pixel"]))
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        values = apply_color_lut(values[..., 0], dataset)[..., :3]
        values = (values >> 8 if values.max() > 255 else values).astype(np.uint8)
    values = values.transpose(0, 3, 1, 2)
    if values.shape[1] == 3:
        return normalize_dtype(values)
    return np.stack([_convert_grey_frame(frame, index, dataset) for index, frame in enumerate(values)])


def _convert_grey_frame(frame: Pixels, frame_index: int, dataset: Dataset) -> Pixels:
    """Return `frame` inverted within its stored range if it is MONOCHROME1, and then rescaled."""
    if dataset.PhotometricInterpretation == "MONOCHROME1":
        if frame.dtype.kind == "u":
            frame = 2**dataset.BitsStored - 1 - frame
        else:
            frame = ~frame if frame.dtype.kind == "i" else -frame
    transform = _find_value_transform(dataset, frame_index)
    if transform.get("ModalityLUTSequence"):
        frame = apply_modality_lut(frame, transform)
    else:
        # Either element may be absent or empty, which `apply_modality_lut` does not allow for.
        slope = float(transform.get("RescaleSlope") or 1)
        intercept = float(transform.get("RescaleIntercept") or 0)
        if (slope, intercept) != (1, 0):
            frame = frame.astype(np.float64) * slope + intercept
    return normalize_physical_values(frame)


def _find_value_transform(dataset: Dataset, frame_index: int) -> Dataset:
    """Return the dataset with the frame's rescale elements. Enhanced files nest them in functional groups."""
    for name, index in (
        ("PerFrameFunctionalGroupsSequence", frame_index),
        ("SharedFunctionalGroupsSequence", 0),
    ):
        groups = dataset.get(name) or ()
        if index < len(groups) and groups[index].get("PixelValueTransformationSequence"):
            transform: Dataset = groups[index].PixelValueTransformationSequence[0]
            return transform
    return dataset
