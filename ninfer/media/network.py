"""Connections that go only to checked addresses, and end at a deadline."""

import functools
import io
import socket
import ssl
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from .addresses import is_public
from .deadline import Deadline
from .error import FETCH_FAILED, MediaError
from .options import MediaOptions

_MOST_ADDRESSES = 4  # that are tried


class Network:
    """All that touches the outside. Tests substitute it."""

    def resolve(self, host: str, port: int) -> Sequence[str]:
        return [str(found[4][0]) for found in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]

    def connect(self, address: str, port: int, seconds: float) -> socket.socket:
        """`address` is numeric, so no second look-up can give another answer."""
        return socket.create_connection((address, port), seconds)

    @functools.cached_property
    def tls(self) -> ssl.SSLContext:
        return ssl.create_default_context()


def open_connection(
    network: Network, host: str, port: int, secure: bool, options: MediaOptions, deadline: Deadline
) -> socket.socket:
    addresses = _resolve(network, host, port, deadline)
    if not options.allow_private_addresses and not all(map(is_public, addresses)):
        raise MediaError(f"{host} has a private, loopback or other non-public address, which is not allowed")
    failure = OSError("it has no address")
    for address in _alternating(addresses)[:_MOST_ADDRESSES]:
        try:
            connection = network.connect(address, port, min(options.connect_seconds, deadline.left()))
        except OSError as error:
            failure = error
            continue
        if not secure:
            return connection
        with connection:  # wrapping takes over its descriptor
            connection.settimeout(min(options.connect_seconds, deadline.left()))
            return network.tls.wrap_socket(connection, server_hostname=host)
    raise failure


def _resolve(network: Network, host: str, port: int, deadline: Deadline) -> Sequence[str]:
    """getaddrinfo has no timeout, so it gets a thread that can be left behind."""
    answer: Future[Sequence[str]] = Future()

    def ask() -> None:
        try:
            answer.set_result(network.resolve(host, port))
        except Exception as error:
            answer.set_exception(MediaError(f"{host} cannot be resolved: {error}", FETCH_FAILED))

    deadline.left()
    threading.Thread(target=ask, name="ninfer-resolve", daemon=True).start()
    while True:
        with suppress(TimeoutError):
            return answer.result(deadline.slice())


def _alternating(addresses: Sequence[str]) -> list[str]:
    """IPv6 and IPv4 in turn, so that a family without a route cannot use up every try."""
    ranks = [sum((":" in other) == (":" in one) for other in addresses[:at]) for at, one in enumerate(addresses)]
    return [addresses[at] for at in sorted(range(len(addresses)), key=ranks.__getitem__)]


class Wire(io.RawIOBase):
    """A socket as http.client reads it. Every read obeys the deadline, so dripping bytes cannot put that off."""

    def __init__(self, connection: socket.socket, deadline: Deadline, most_bytes: int) -> None:
        self._connection = connection
        self._deadline = deadline
        self.allowance = most_bytes

    def send(self, data: bytes) -> None:
        self._connection.settimeout(self._deadline.left())
        self._connection.sendall(data)

    def makefile(self, _mode: str) -> io.BufferedReader:
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self.allowance < 0:
            raise MediaError("its server sends far more than the file", FETCH_FAILED)
        while True:
            self._connection.settimeout(self._deadline.slice())
            with suppress(TimeoutError):
                count = self._connection.recv_into(buffer)
                self.allowance -= count
                return count
