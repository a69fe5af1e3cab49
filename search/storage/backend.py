"""The storage of data and runs: a local directory, or an s3:// or gs:// address.

All other code works on local files. Remote data is downloaded, and a remote run has a working copy.
"""

import errno
import shutil
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

import pyarrow as pa
from filelock import FileLock, Timeout
from pyarrow import fs

from ensemble.artifacts.paths import LOCK_FILE, LOGITS_DIRECTORY, WEIGHTS_DIRECTORY
from search.storage.lease import Lease
from tasks.runtime.errors import InputError
from tasks.runtime.messages import logger

type Location = str | Path

LOCAL_LEASE_FILE = f"{LOCK_FILE}.lease"
# Lustre without its flock mount option, NFS without a lock daemon, and some FUSE file systems.
_FLOCK_UNSUPPORTED_ERRNOS = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP
_DOWNLOAD_THREAD_COUNT = 16


class Store:
    """A run directory that one driver has locked. The base class implements local storage."""

    def __init__(self, path: Path, location: Location, lease: Lease | None = None) -> None:
        self.path = path
        self.location = location
        self.lease = lease

    def upload_files(self, *files: Path) -> None:
        """Copy `files` of the run directory to durable storage, in the given order."""
        self._check_lease()

    def sync_changes(self) -> None:
        """Upload or delete every file that has changed outside logits/ and weights/."""
        self._check_lease()

    def delete_file(self, file: Path) -> None:
        self._check_lease()
        file.unlink(missing_ok=True)

    def _check_lease(self) -> None:
        if self.lease:
            self.lease.check()


class _RemoteStore(Store):
    def __init__(self, path: Path, address: str, filesystem: fs.FileSystem, root: str, lease: Lease) -> None:
        super().__init__(path, address, lease)
        self._filesystem = filesystem
        self._root = root
        _download(filesystem, root, path)
        self._mtimes = self._read_mtimes()

    def _read_mtimes(self) -> dict[Path, int]:
        entries = [
            entry
            for entry in self.path.glob("[!.]*")
            if entry.name not in (LOGITS_DIRECTORY, WEIGHTS_DIRECTORY)
        ]
        files = [*entries, *(file for entry in entries for file in entry.rglob("[!.]*"))]
        return {file: file.stat().st_mtime_ns for file in files if file.is_file()}

    def _get_key(self, file: Path) -> str:
        self._check_lease()
        return f"{self._root}/{file.relative_to(self.path).as_posix()}"

    def upload_files(self, *files: Path) -> None:
        # Not on the main thread, where a signal could close a stream early and so store an empty object.
        with ThreadPoolExecutor(1) as executor:
            executor.submit(self._upload, files).result()

    def _upload(self, files: tuple[Path, ...]) -> None:
        for file in files:
            content = file.read_bytes()
            # The object appears only when the stream is closed, so the write is atomic.
            with self._filesystem.open_output_stream(self._get_key(file), compression=None) as stream:
                stream.write(content)

    def sync_changes(self) -> None:
        mtimes = self._read_mtimes()
        self.upload_files(*(file for file, mtime in mtimes.items() if self._mtimes.get(file) != mtime))
        for file in self._mtimes.keys() - mtimes.keys():
            self.delete_file(file)
        self._mtimes = mtimes

    def delete_file(self, file: Path) -> None:
        with suppress(FileNotFoundError):
            self._filesystem.delete_file(self._get_key(file))
        super().delete_file(file)


def is_remote(location: Location) -> bool:
    return str(location).startswith(("s3://", "gs://"))


@contextmanager
def lock_run_directory(out: Location) -> Generator[Store]:
    """Lock `out` for one driver and yield its store. The lock of a dead driver does not block."""
    busy_error = InputError(f"Another search is using {out}. Wait for it, or choose another --out.")
    if is_remote(out):
        filesystem, root = _open_filesystem(str(out))
        with (
            Lease(filesystem, f"{root}/{LOCK_FILE}", busy_error) as lease,
            TemporaryDirectory(ignore_cleanup_errors=True) as working_directory,
        ):
            yield _RemoteStore(
                Path(working_directory, PurePosixPath(root).name), str(out), filesystem, root, lease
            )
        return
    path = Path(out)
    is_new = not path.exists()
    path.mkdir(parents=True, exist_ok=True)
    try:
        with _lock_directory(path, busy_error) as local_lease:
            try:
                yield Store(path, out, local_lease)
            finally:
                # Remove the directory that a rejected command has created.
                if is_new and {file.name for file in path.iterdir()} <= {LOCK_FILE, LOCAL_LEASE_FILE}:
                    shutil.rmtree(path, ignore_errors=True)
    finally:
        if is_new:
            with suppress(OSError):  # Windows deletes the lock file only when the lock is released.
                path.rmdir()


@contextmanager
def _lock_directory(directory: Path, busy_error: InputError) -> Generator[Lease | None]:
    """Hold an operating system lock, or else a lease, which is then yielded."""
    with ExitStack() as stack:
        lease = None
        try:
            # filelock's fallback is a marker file, which no other host removes after its owner is killed.
            stack.enter_context(FileLock(directory / LOCK_FILE, blocking=False, fallback_to_soft=False))
        except Timeout as error:
            raise busy_error from error
        except OSError as error:
            if error.errno not in _FLOCK_UNSUPPORTED_ERRNOS:
                raise
            lease = Lease(
                fs.LocalFileSystem(), (directory / LOCAL_LEASE_FILE).absolute().as_posix(), busy_error
            )
            stack.enter_context(lease)
        yield lease


@contextmanager
def download_data(data: Location) -> Generator[Path]:
    """Yield a local path to `data`. A remote sheet is downloaded with its parent directory."""
    if not is_remote(data):
        yield Path(data)
        return
    filesystem, key = _open_filesystem(str(data))
    file_type = filesystem.get_file_info(key).type
    source = PurePosixPath(key)
    if file_type == fs.FileType.NotFound:
        raise InputError(f"{data} does not exist. Give a directory of class directories, or a sheet.")
    logger.info(f"Copying {data}")
    with TemporaryDirectory(ignore_cleanup_errors=True) as temp_directory:
        if file_type == fs.FileType.File:
            _download(filesystem, key.rpartition("/")[0], Path(temp_directory))
        else:
            _download(filesystem, key, Path(temp_directory, source.name))
        yield Path(temp_directory, source.name)


def _open_filesystem(address: str) -> tuple[fs.FileSystem, str]:
    """Return the file system and BUCKET/KEY. The key is literal: `#`, `?` and `%` are not URI syntax."""
    scheme, _, location = address.partition("://")
    authority, _, key = location.partition("/")
    segments = key.rstrip("/").split("/") if key.strip("/") else []
    if not authority or {"?", "#"} & set(authority) or {"", ".", ".."} & set(segments):
        raise InputError(
            f"{address} is not a valid address. Expected {scheme}://BUCKET/KEY, "
            "with no empty, '.' or '..' segment."
        )
    try:
        filesystem, bucket_name = fs.FileSystem.from_uri(f"{scheme}://{authority}")
    except (pa.ArrowInvalid, OSError) as error:
        raise InputError(f"Cannot reach {address}: {error}") from error
    return filesystem, "/".join([bucket_name, *segments])


def _download(filesystem: fs.FileSystem, root: str, directory: Path) -> None:
    """Download every object under `root` to `directory`.

    `fs.copy_files` creates only the directories that are listed, and GCS lists no implicit ones.
    """

    def download_object(key: str) -> None:
        relative_path = Path(key.removeprefix(f"{root}/"))
        if relative_path.anchor or ".." in relative_path.parts:
            raise InputError(f"The key of the object {key} points outside {root}. Rename the object.")
        file = directory / relative_path
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            # Exclusive creation detects two keys with one local path, as on a case-insensitive disk.
            with filesystem.open_input_stream(key, compression=None) as source, file.open("xb") as target:
                shutil.copyfileobj(source, target, 2**23)
        except OSError as error:
            raise InputError(f"Cannot copy the object {key}: {error}") from error

    directory.mkdir(exist_ok=True)
    entries = filesystem.get_file_info(fs.FileSelector(root, recursive=True))
    keys = [entry.path for entry in entries if entry.is_file and entry.base_name != LOCK_FILE]
    with ThreadPoolExecutor(_DOWNLOAD_THREAD_COUNT) as executor:
        list(executor.map(download_object, keys, buffersize=4 * _DOWNLOAD_THREAD_COUNT))
