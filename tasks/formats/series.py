"""The order of the slices of a DICOM series, from their headers."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tasks.formats.registry import DICOM, find_reader_by_name

_TAGS = (
    *("SeriesInstanceUID", "ImagePositionPatient", "ImageOrientationPatient"),
    *("SliceLocation", "InstanceNumber", "NumberOfFrames"),
)


def sort_slices(paths: Sequence[Path]) -> tuple[Path, ...] | None:
    """Return `paths` in order of position if they are the slices of one DICOM series, and otherwise None.

    Slices at one position, or without any, are in the order of their instance numbers.
    """
    if len(paths) < 2 or any(find_reader_by_name(path.name) not in (DICOM, None) for path in paths):
        return None
    from pydicom import dcmread

    keys = {}
    series = set()
    normal = None  # Of the first slice, so that all positions lie on one axis.
    for path in paths:
        try:
            with warnings.catch_warnings(action="ignore"):
                header = dcmread(path, stop_before_pixels=True, force=True, specific_tags=list(_TAGS))
                position = float(header.get("SliceLocation") or 0)
                if header.get("ImagePositionPatient"):
                    if normal is None:
                        orientation = np.array(header.get("ImageOrientationPatient") or np.eye(3)[:2], float)
                        normal = np.cross(*orientation.reshape(2, 3))
                    position = float(normal @ np.array(header.ImagePositionPatient, float))
                keys[path] = round(position, 3), int(header.get("InstanceNumber") or 0)
                series.add(header.get("SeriesInstanceUID"))
                if int(header.get("NumberOfFrames") or 1) > 1:
                    return None
        except Exception:  # The parser raises arbitrary exception types. Decoding reports the file.
            return None
    positions = {position for position, _ in keys.values()}
    # Some anonymizers give each slice a series of its own.
    is_one_series = len(series) == 1 or len(series) == len(positions) == len(paths)
    if not is_one_series or len(set(keys.values())) < len(paths):
        return None
    return tuple(sorted(paths, key=keys.__getitem__))
