"""Binds the calling thread, and no other, to CPUs or to a node's memory for a while. A refusal raises OSError."""

import ctypes
import errno
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from .topology import Cpus

# The C library has no wrappers for these.
_MEMORY_CALLS = {
    "x86_64": {"get_mempolicy": 239, "set_mempolicy": 238},
    "aarch64": {"get_mempolicy": 236, "set_mempolicy": 237},
}
_DEFAULT_POLICY, _PREFERRED_POLICY = 0, 1


@contextmanager
def running_on(cpus: Cpus) -> Iterator[None]:
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        with suppress(OSError):  # the container has lost those CPUs meanwhile
            os.sched_setaffinity(0, before)


@contextmanager
def allocating_on(node: int) -> Iterator[None]:
    """Other nodes take over when that one is full. A policy that the thread already has, as from numactl, stays."""
    policy = ctypes.c_int()
    _call("get_mempolicy", ctypes.addressof(policy), 0, 0, 0, 0)
    if policy.value != _DEFAULT_POLICY:
        yield
        return
    mask = (ctypes.c_uint64 * (node // 64 + 1))()
    mask[node // 64] = 1 << node % 64
    _call("set_mempolicy", _PREFERRED_POLICY, ctypes.addressof(mask), 64 * len(mask) + 1)  # it reads one bit fewer
    try:
        yield
    finally:
        _call("set_mempolicy", _DEFAULT_POLICY, 0, 0)


def _call(name: str, *arguments: int) -> None:
    if platform.machine() not in _MEMORY_CALLS:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    number = _MEMORY_CALLS[platform.machine()][name]
    if ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, (number, *arguments))):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
