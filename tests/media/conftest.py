"""Libraries whose only way out is to this folder's own loopback server."""

import socket
import threading
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from ninfer.media import MediaLibrary, MediaOptions
from ninfer.media.network import Network


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        with suppress(OSError):
            self.server.routes[self.path](self)

    def reply(self, body=b"", status=200, **headers):
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            if value is not None:
                self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Web(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.routes, self.requests, self.tls = {}, [], None

    def serve(self, path, *args, **kwargs):
        self.routes[path] = lambda handler: handler.reply(*args, **kwargs)

    def get_request(self):
        connection, peer = super().get_request()
        return self.tls.wrap_socket(connection, server_side=True) if self.tls else connection, peer


class FakeNetwork(Network):
    """Asks no name server, and takes every connection to `web`, whatever its address. So a broken guard is harmless."""

    PUBLIC = "8.8.8.8"  # only ever a label

    def __init__(self):
        self.names, self.connections, self.web = {"example.test": [self.PUBLIC]}, [], None

    def resolve(self, host, port):
        if host in self.names:
            return self.names[host]
        return [
            found[4][0] for found in socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM, 0, socket.AI_NUMERICHOST)
        ]

    def connect(self, address, port, seconds):
        self.connections.append((address, port))
        if not self.web:
            raise ConnectionRefusedError(111, "Connection refused")
        return super().connect(*self.web.server_address, 30)


@pytest.fixture
def network():
    return FakeNetwork()


@pytest.fixture
def web(network):
    with Web() as network.web:
        threading.Thread(target=network.web.serve_forever, args=(0.01,), daemon=True).start()
        yield network.web
        network.web.shutdown()


@pytest.fixture
def library_with(network):
    with ExitStack() as stack:
        yield lambda rules=None, **options: stack.enter_context(MediaLibrary(MediaOptions(**options), rules, network))


@pytest.fixture
def library(library_with):
    return library_with()
