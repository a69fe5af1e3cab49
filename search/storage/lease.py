"""A lock for object stores and file systems without `flock`. It expires unless its holder rewrites it.

The lease is `.lock` in a bucket, and `.lock.lease` on a file system such as Lustre without its `flock` mount
option. The latter is tested with a simulated `flock` error, not on Lustre.
"""

import re
import secrets
import threading
import time
from contextlib import suppress
from itertools import count
from typing import Self

from pyarrow import fs

from tasks.runtime.errors import InputError

RENEWAL_SECONDS = 2.0
MAX_MISSED_RENEWALS = 4


class Lease:
    """A lease that compares no clocks. A holder that was only slow detects the loss, and stops."""

    def __init__(self, filesystem: fs.FileSystem, key: str, busy_error: InputError) -> None:
        self._filesystem = filesystem
        self._key = key
        self._busy_error = busy_error
        self._holder_id = secrets.token_hex(8)
        self.lost = threading.Event()
        self._released = threading.Event()
        self._renewal_thread = threading.Thread(target=self._renew_periodically, daemon=True)

    def __enter__(self) -> Self:
        if (content := self._read_content()) is not None:
            self._wait_for_expiry(content)
        self._write_content(0)
        # There is no compare-and-swap. Of drivers that start together, the last writer holds the lease.
        time.sleep(RENEWAL_SECONDS / 10)
        if not self._is_owned():
            raise self._busy_error
        self._renewal_thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._renewal_thread.join()
        with suppress(OSError):
            if self._is_owned():
                self._filesystem.delete_file(self._key)

    def check(self) -> None:
        """Raise `busy_error` if another driver has taken the lease."""
        if self.lost.is_set():
            raise self._busy_error

    def _wait_for_expiry(self, initial_content: str) -> None:
        # A local file is empty while it is rewritten, so an empty lease may have a live holder.
        if not re.fullmatch(r"(\w+ \d+)?", initial_content):
            raise InputError(f"{self._key} is not the lock file of a search. Choose another --out.")
        for _ in range(MAX_MISSED_RENEWALS):
            time.sleep(RENEWAL_SECONDS)
            if (content := self._read_content()) is None:
                return
            if content != initial_content:
                raise self._busy_error

    def _is_owned(self) -> bool:
        return (self._read_content() or "").startswith(self._holder_id)

    def _renew_periodically(self) -> None:
        for renewal_index in count(1):
            if self._released.wait(RENEWAL_SECONDS):
                return
            with suppress(OSError):  # The next renewal retries.
                if not (self._read_content() or self._holder_id).startswith(self._holder_id):
                    self.lost.set()
                    return
                self._write_content(renewal_index)

    def _read_content(self) -> str | None:
        try:
            with self._filesystem.open_input_stream(self._key) as stream:
                return str(stream.read().decode(errors="replace"))
        except FileNotFoundError:
            return None

    def _write_content(self, renewal_index: int) -> None:
        with self._filesystem.open_output_stream(self._key) as stream:
            stream.write(f"{self._holder_id} {renewal_index}".encode())
