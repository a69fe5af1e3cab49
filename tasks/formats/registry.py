"""The table of readers, and the table of formats that are recognized but not read."""

from typing import NamedTuple

SIGNATURE_LENGTH = 132  # bytes at the start of a file that contain every signature

TIFF_SUFFIXES = (".tif", ".tiff", ".btf")


class Reader(NamedTuple):
    """A format, and the module of `tasks.formats.readers` whose `open_file` reads it."""

    name: str
    module: str
    suffixes: tuple[str, ...]
    signatures: tuple[bytes, ...] = ()
    signature_offset: int = 0
    extra: str | None = None  # The optional dependencies that the module needs.
    is_often_converted: bool = False  # If True, a copy in another format replaces the file.

    def matches_header(self, header: bytes) -> bool:
        """Return whether `header`, the start of a file, has one of the format's signatures."""
        return header.startswith(self.signatures, self.signature_offset)


class UnsupportedFormat(NamedTuple):
    name: str
    suffixes: tuple[str, ...]
    remedy: str = "Convert to TIFF or PNG."
    signatures: tuple[bytes, ...] = ()
    is_always_image: bool = True  # If False, such files may accompany the images, and are then skipped.

    @property
    def advice(self) -> str:
        return f"{self.name} files are not read. {self.remedy}"


DICOM = Reader("DICOM", "dicom", (".dcm", ".dicom", ".ima"), (b"DICM",), 128, is_often_converted=True)
OME_ZARR = Reader("OME-Zarr", "ome_zarr", (".zarr",), extra="microscopy", is_often_converted=True)
_PILLOW = Reader(
    "PNG, JPEG, BMP, Netpbm, GIF or WebP",
    "pillow",
    (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".pgm", ".ppm", ".pbm", ".pnm", ".gif", ".webp"),
    (b"\x89PNG\r\n", b"\xff\xd8\xff", b"GIF8", b"RIFF", b"BM"),
)
READERS = (
    DICOM,  # First, because its preamble may be a TIFF header.
    _PILLOW,
    Reader("TIFF", "tiff", TIFF_SUFFIXES, (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")),
    Reader("NumPy", "npy", (".npy",), (b"\x93NUMPY",)),
    Reader("NIfTI", "nifti", (".nii", ".nii.gz"), is_often_converted=True),
    Reader("CZI", "czi", (".czi",), (b"ZISRAWFILE",), extra="microscopy", is_often_converted=True),
    Reader("ND2", "nd2", (".nd2",), (b"\xda\xce\xbe\n",), extra="microscopy", is_often_converted=True),
    Reader("LIF", "lif", (".lif",), extra="microscopy", is_often_converted=True),
    OME_ZARR,
)
IMAGE_SUFFIXES = tuple(suffix for reader in READERS for suffix in reader.suffixes)

_BIO_FORMATS = "Convert to OME-TIFF with Fiji or Bio-Formats: bfconvert FILE FILE.ome.tif"
_GDAL = "Convert to TIFF with GDAL: gdal_translate FILE FILE.tif"
_ARRAYS = "Save each sample as a TIFF or .npy file."
_UNSUPPORTED_FORMATS = (
    UnsupportedFormat("Zeiss LSM", (".lsm",), _BIO_FORMATS),
    UnsupportedFormat("Olympus", (".oib", ".oif", ".oir", ".vsi"), _BIO_FORMATS),
    UnsupportedFormat("Imaris", (".ims",), _BIO_FORMATS),
    UnsupportedFormat("DeltaVision", (".dv",), _BIO_FORMATS),
    UnsupportedFormat("HEIF", (".heic", ".heif")),
    UnsupportedFormat("AVIF", (".avif",)),
    UnsupportedFormat("JPEG 2000", (".jp2", ".j2k"), signatures=(b"\0\0\0\x0cjP  ", b"\xffO\xffQ")),
    UnsupportedFormat("JPEG XL", (".jxl",), signatures=(b"\0\0\0\x0cJXL ", b"\xff\x0a")),
    UnsupportedFormat("Camera raw", (".dng", ".cr2", ".nef")),
    UnsupportedFormat("FITS", (".fits",), signatures=(b"SIMPLE  =",)),
    UnsupportedFormat("Per-sample .npz", (".npz",), _ARRAYS),
    UnsupportedFormat(
        "Git LFS pointer", (), "Download the images: git lfs pull", (b"version https://git-lfs",)
    ),
    *(
        UnsupportedFormat(name, suffixes, remedy, signatures, is_always_image=False)
        for name, suffixes, remedy, signatures in (
            ("HDF5", (".h5", ".hdf5", ".hdf", ".he5"), _ARRAYS, (b"\x89HDF",)),
            ("MATLAB", (".mat",), _ARRAYS, (b"MATLAB ",)),
            ("TFRecord", (".tfrecord", ".tfrecords", ".tfrec"), _ARRAYS, ()),
            ("Pickle and PyTorch", (".pkl", ".pickle", ".pt", ".pth"), _ARRAYS, ()),
            ("NetCDF", (".nc",), _GDAL, (b"CDF\x01", b"CDF\x02")),
            ("ENVI and Analyze", (".hdr", ".img"), _ARRAYS, ()),
            ("NRRD", (".nrrd", ".nhdr"), _BIO_FORMATS, (b"NRRD",)),
            ("MetaImage", (".mha", ".mhd"), "Convert to NIfTI.", ()),
            ("MRC", (".mrc", ".mrcs"), _BIO_FORMATS, ()),
            ("Gatan", (".dm3", ".dm4"), _BIO_FORMATS, ()),
            ("Whole-slide", (".svs", ".ndpi", ".mrxs", ".scn"), "Export tiles as TIFF or PNG.", ()),
            ("Video", (".mp4", ".avi", ".mov", ".mkv"), "Export the frames as TIFF or PNG.", ()),
            ("PDF", (".pdf",), "Export the images as TIFF or PNG.", (b"%PDF",)),
        )
    ),
)


def find_reader_by_name(name: str) -> Reader | None:
    """Return the reader for the suffix of the file name `name`, in any case."""
    name = name.lower()
    return next((reader for reader in READERS if name.endswith(reader.suffixes)), None)


def find_unsupported_format(name: str) -> UnsupportedFormat | None:
    """Return the unsupported format that has the suffix of the file name `name`."""
    name = name.lower()
    return next((entry for entry in _UNSUPPORTED_FORMATS if name.endswith(entry.suffixes)), None)


def identify_format(name: str, header: bytes) -> Reader | UnsupportedFormat:
    """Return the format of the file `name` that starts with `header`. A signature overrides the suffix."""
    for reader in READERS:
        if reader.matches_header(header):
            return reader
    if not name.lower().endswith(".nd2"):  # Early ND2 files have the signature of JPEG 2000.
        for entry in _UNSUPPORTED_FORMATS:
            if header.startswith(entry.signatures):
                return entry
    # Formats without a signature are identified by their suffix. Pillow reports any other unknown content.
    named_reader = find_reader_by_name(name)
    return named_reader if named_reader and named_reader.is_often_converted else _PILLOW
