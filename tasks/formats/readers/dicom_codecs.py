"""A pydicom decoder plugin for the transfer syntaxes that imagecodecs decodes and Pillow does not."""

from pathlib import Path
from typing import Any

import imagecodecs
from pydicom import Dataset, uid
from pydicom.pixels.decoders.base import Decoder, DecodeRunner, get_decoder

from tasks.runtime.errors import InputError

_BUILT_IN_SYNTAXES = (
    *uid.UncompressedTransferSyntaxes,
    uid.RLELossless,
    uid.JPEGBaseline8Bit,
    uid.JPEGExtended12Bit,
    uid.JPEG2000Lossless,
    uid.JPEG2000,
)
_HTJ2K_SYNTAXES = (uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K)
_PLUGIN_SYNTAXES = (uid.JPEGLossless, uid.JPEGLosslessSV1, *uid.JPEGLSTransferSyntaxes, *_HTJ2K_SYNTAXES)


def select_decoder(path: Path, dataset: Dataset) -> Decoder:
    """Return the decoder for the transfer syntax of `dataset`, or raise an InputError that names it."""
    syntax = dataset.file_meta.TransferSyntaxUID
    if syntax in _PLUGIN_SYNTAXES or (syntax == uid.JPEGExtended12Bit and dataset.BitsStored > 8):
        decoder = Decoder(syntax)  # A private instance leaves pydicom's global decoders unchanged.
        decoder.add_plugin("imagecodecs", (__name__, decode_frame.__name__))
        return decoder
    if syntax not in _BUILT_IN_SYNTAXES:
        raise InputError(
            f"{path} has the DICOM transfer syntax {syntax.name!a:.100}, which is not read. "
            "Export it uncompressed, or export its frames as TIFF or PNG."
        )
    return get_decoder(syntax)


def is_available(syntax: str) -> bool:
    """Return whether this plugin decodes `syntax`. pydicom calls this function by its name."""
    return syntax in (*_PLUGIN_SYNTAXES, uid.JPEGExtended12Bit)


def decode_frame(content: bytes, runner: DecodeRunner) -> bytes:
    """Return the pixels of one compressed frame, and describe their layout to `runner`."""
    # With a fixed buffer, a frame that is larger than the DICOM header declares is an error.
    buffer: Any = bytearray(4 * runner.rows * runner.columns * runner.samples_per_pixel)
    if runner.transfer_syntax in uid.JPEGLSTransferSyntaxes:
        values = imagecodecs.jpegls_decode(content, out=buffer)
    elif runner.transfer_syntax in _HTJ2K_SYNTAXES:
        values = imagecodecs.jpeg2k_decode(content, planar=False, out=buffer)
        if runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):
            runner.set_option("photometric_interpretation", "RGB")
    else:
        # Equal color spaces disable the conversion, which pydicom applies according to the DICOM header.
        color_space = "RGB" if runner.samples_per_pixel == 3 else None
        values = imagecodecs.jpeg8_decode(
            content, colorspace=color_space, outcolorspace=color_space, out=buffer
        )
    is_planar = values.ndim == 3 and values.shape[-1] != runner.samples_per_pixel
    runner.set_option("planar_configuration", int(is_planar))
    runner.set_option("bits_allocated", 8 * values.itemsize)
    return values.tobytes()
