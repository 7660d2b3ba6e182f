"""A folder that appears whole or not at all, and never in the place of anything."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import RequestError

_LOCK = ".lock"


def require_vacant(folder: Path) -> None:
    """An empty folder will do, if a rename can replace it."""
    with _reporting(folder):
        if not os.path.lexists(folder):
            return
        if not folder.is_dir() or any(folder.iterdir()):
            raise RequestError(f"--out {folder} already exists, and nothing is ever overwritten; name a new folder")
        if os.path.ismount(folder.resolve()) or folder.samefile("."):
            raise RequestError(f"--out {folder} is a mount point or the working directory; name a new folder inside it")


@contextmanager
def new_folder(folder: Path, nbytes: int) -> Iterator[Path]:
    """Yields a hidden neighbour of `folder` with room for `nbytes`, which takes its name if the block succeeds."""
    require_vacant(folder)
    with _reporting(folder):
        final = folder.resolve()
        partial = final.with_name(f".{final.name}.partial")
        with _claimed(partial):
            free = shutil.disk_usage(partial).free
            if free < nbytes:
                raise RequestError(f"{folder} needs {nbytes:,} bytes, and its disk has {free:,} free")
            yield partial
            for path in (*partial.iterdir(), partial):
                _flush(path)
            partial.rename(final)  # which fails if anything but an empty folder has come there meanwhile
        (final / _LOCK).unlink()
        _flush(final.parent)


@contextmanager
def _claimed(partial: Path) -> Iterator[None]:
    """The lock ends with its process, which tells the remains of a killed run from the work of a live one."""
    if partial.is_symlink():
        raise RequestError(f"{partial} is in the way")
    partial.mkdir(parents=True, exist_ok=True)
    with (partial / _LOCK).open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            ours = os.path.samestat(os.fstat(lock.fileno()), (partial / _LOCK).stat())
        except (BlockingIOError, FileNotFoundError):
            ours = False
        if not ours:
            raise RequestError(f"another conversion is writing {partial}")
        try:
            for path in partial.iterdir():
                if path.name != _LOCK:
                    path.unlink()
            yield
        except BaseException:
            shutil.rmtree(partial, ignore_errors=True)
            raise


def _flush(path: Path) -> None:
    """So that a power cut cannot leave the name without the bytes."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _reporting(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RequestError(f"cannot write {folder}: {error.strerror}") from error
