"""The cache's files: their names, their permissions, and the locks by which processes share them."""

import contextlib
import errno
import fcntl
import os
import re
import stat
import time
from collections.abc import Iterator
from pathlib import Path

from ...host.extents import open_direct
from .format import NAME_BYTES, SIGNATURE, BadFile, check_signature, is_ours

COMMITTED = ".checkpoint"
PENDING = ".pending"
_BLOCK = ".block"
_NAME = f"[0-9a-f]{{{2 * NAME_BYTES}}}"
_RECORD_NAME = re.compile(rf"{_NAME}(\{COMMITTED}|\{PENDING})")
_BLOCK_NAME = re.compile(rf"{_NAME}\{_BLOCK}")

_READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # a link is not ours, and a pipe must not hang the store
_CREATE = os.O_RDWR | os.O_CREAT | os.O_EXCL
_LOCK_SECONDS = 30


def new_name() -> bytes:
    """Names are never reused, so no file is ever overwritten, and a bad one is in nobody's way."""
    return os.urandom(NAME_BYTES)


class Folder:
    def __init__(self, directory: Path) -> None:
        self.root = directory / "ninfer-cache"
        self.records = self.root / "records"
        self.blocks = self.root / "blocks"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Held to add, rename or remove a record, and to remove a block."""
        self._create()  # each time, since a user may delete the cache of a running server
        file = os.open(self.root, os.O_RDONLY | os.O_DIRECTORY)
        try:
            _lock(file, fcntl.LOCK_EX)
            yield
        finally:
            release(file)

    def free_bytes(self) -> int:
        status = os.statvfs(self.root)
        return status.f_bavail * status.f_frsize if status.f_blocks else 1 << 62  # some file systems do not say

    def record_names(self) -> set[str]:
        return set(filter(_RECORD_NAME.fullmatch, os.listdir(self.records)))

    def block_names(self) -> set[bytes]:
        names = filter(_BLOCK_NAME.fullmatch, os.listdir(self.blocks))
        return {bytes.fromhex(name.removesuffix(_BLOCK)) for name in names}

    def block_path(self, name: bytes) -> str:
        return f"{self.blocks}/{name.hex()}{_BLOCK}"

    def open_block(self, name: bytes) -> int:
        file = open_direct(self.block_path(name), _READ)
        if not stat.S_ISREG(os.fstat(file).st_mode):
            os.close(file)
            raise BadFile("is not a cache file")
        os.set_blocking(file, True)  # or io_uring might refuse to wait for the disk
        return file

    def create_block(self, name: bytes) -> int:
        return open_direct(self.block_path(name), _CREATE)

    def remove_block(self, name: bytes) -> None:
        _remove_if_ours(self.block_path(name))

    def read_record(self, name: str) -> bytes:
        file = os.open(self.records / name, _READ)
        try:
            if not stat.S_ISREG(os.fstat(file).st_mode):
                raise BadFile("is not a cache file")
            check_signature(os.pread(file, len(SIGNATURE), 0))  # before reading what may be huge
            with open(file, "rb", closefd=False) as stream:
                return stream.read()
        finally:
            os.close(file)

    def create_record(self, name: str, content: bytes) -> int:
        """Returns it held, as `hold` does."""
        file = os.open(self.records / name, _CREATE, 0o600)
        try:
            _lock(file, fcntl.LOCK_SH)
            with open(file, "wb", closefd=False) as stream:
                stream.write(content)
        except OSError:
            release(file)
            os.unlink(self.records / name)
            raise
        return file

    def hold(self, name: str) -> int:
        """Keeps every process from removing a record, and so its blocks, until `release` or this one's death."""
        file = os.open(self.records / name, _READ)
        try:
            _lock(file, fcntl.LOCK_SH)
            os.stat(self.records / name)  # it may have gone while this waited
        except OSError:
            release(file)
            raise
        return file

    def is_held(self, name: str) -> bool:
        with self._claimed(name) as claimed:
            return not claimed

    def remove_record(self, name: str) -> bool:
        """False if it is held."""
        with self._claimed(name) as claimed:
            if claimed:
                _remove_if_ours(self.records / name)
            return claimed

    def last_used(self, name: str) -> float:
        try:
            return os.lstat(self.records / name).st_mtime
        except FileNotFoundError:
            return 0

    def mark_used(self, name: str, when: float) -> None:
        with contextlib.suppress(OSError):  # it only orders evictions
            os.utime(self.records / name, (when, when), follow_symlinks=False)

    @contextlib.contextmanager
    def _claimed(self, name: str) -> Iterator[bool]:
        try:
            file = os.open(self.records / name, _READ | os.O_RDWR)  # as NFS demands for an exclusive lock
        except OSError as error:
            if is_passing(error):
                raise
            yield True
            return
        try:
            yield _try_lock(file, fcntl.LOCK_EX)
        finally:
            release(file)

    def _create(self) -> None:
        for parent in reversed(self.root.parents):
            if not parent.is_dir():
                _make_folder(parent)
        for folder in (self.root, self.records, self.blocks):
            _make_folder(folder)
            status = folder.stat()
            if status.st_uid != os.geteuid():
                raise OSError(errno.EPERM, f"{folder} belongs to another user")
            if not os.access(folder, os.R_OK | os.W_OK | os.X_OK, effective_ids=True):
                raise OSError(errno.EACCES, f"{folder} is not writable")
            if status.st_mode & 0o077:  # as after a copy
                folder.chmod(0o700)


def release(file: int) -> None:
    with contextlib.suppress(OSError):
        fcntl.flock(file, fcntl.LOCK_UN)  # closing would leave the lock with a forked child
    with contextlib.suppress(OSError):
        os.close(file)


def is_passing(error: OSError) -> bool:
    """Whether an error says nothing about the file."""
    return error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


def _make_folder(path: Path) -> None:
    try:
        path.mkdir(0o700, exist_ok=True)
    except FileExistsError:
        raise OSError(errno.ENOTDIR, f"{path} is not a folder") from None


def _try_lock(file: int, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _lock(file: int, kind: int) -> None:
    """With a time limit, since the holder may be a process that was suspended."""
    deadline = time.monotonic() + _LOCK_SECONDS
    while not _try_lock(file, kind):
        if time.monotonic() > deadline:
            raise OSError(errno.ETIMEDOUT, "another process keeps it locked")
        time.sleep(0.002)


def _remove_if_ours(path: str | Path) -> None:
    with contextlib.suppress(OSError):  # gone, or no regular file; anything else is left for the next sweep
        file = os.open(path, _READ)
        try:
            if is_ours(os.pread(file, len(SIGNATURE), 0)):
                os.unlink(path)
        finally:
            os.close(file)
