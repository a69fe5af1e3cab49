"""PNG decoding without libpng's warnings."""

import logging
import threading

import numpy as np
from numpy.typing import NDArray


def decode_png(content: bytes) -> NDArray[np.generic]:
    """Return the pixels of a PNG file, with shape (height, width) or (height, width, channels).

    libpng warns about the color profile of many PNGs that Photoshop writes. Only the warnings of this call
    are dropped: the logger's level, and the records of other threads, are not affected.
    """
    from imagecodecs import png_decode

    thread_id = threading.get_ident()

    def keep_record(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR or threading.get_ident() != thread_id

    logger = logging.getLogger("imagecodecs")
    logger.addFilter(keep_record)
    try:
        return png_decode(content)
    finally:
        logger.removeFilter(keep_record)
