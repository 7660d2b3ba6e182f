"""URLs. Every connection goes to the test's own server: see FakeNetwork."""

import gzip
import shutil
import ssl
import subprocess
import threading
import time
import tracemalloc

import pytest

from ninfer.errors import NInferError
from ninfer.media import Source
from ninfer.media.addresses import is_public

from .samples import noise, opened, refusal, saved

FILE, OTHER = saved(noise(64, 64)), saved(noise(64, 64, seed=1))
URL = "http://example.test/a"
NOT_PUBLIC = """
    0.0.0.0 0.1.2.3 10.0.0.1 100.64.0.1 100.127.255.255 127.0.0.1 127.255.0.1 169.254.7.7 172.16.0.1 172.31.255.255
    192.0.0.100 192.0.2.1 192.168.1.1 198.19.0.1 198.51.100.1 203.0.113.1 224.0.0.1 240.0.0.1 255.255.255.255
    :: ::1 fe80::1 fe80::1%lo fc00::1 fd12::1 fec0::1 ff02::1 ff0e::1 100::1 2001:db8::1 3fff::1
    ::ffff:127.0.0.1 ::ffff:a00:1 ::ffff:0:a00:1 ::127.0.0.1 64:ff9b::7f00:1 64:ff9b:1::1 2002:7f00:1::
    2001:0:808:808::80ff:fffe 2600::5efe:10.0.0.1 2600::200:5efe:10.0.0.1
""".split()  # noqa: SIM905


def test_public_addresses():
    public = "1.1.1.1", "100.63.255.255", "100.128.0.0", "172.32.0.0", "2600::1", "::ffff:1.1.1.1", "64:ff9b::101:101"
    assert all(map(is_public, public))


def test_a_name_with_any_other_address_is_refused(library, network):
    for address in NOT_PUBLIC:
        for addresses in ([address], [network.PUBLIC, address]):
            network.names["example.test"] = addresses
            assert "non-public address" in refusal(library, URL), address
    assert not network.connections


@pytest.mark.parametrize(
    "host", ["127.0.0.1", "127.1", "2130706433", "0x7f.1", "0177.0.0.1", "[::1]", "[::ffff:7f00:1]"]
)
def test_so_is_any_spelling_of_one(library, network, host):
    assert "non-public address" in refusal(library, f"http://{host}/a")
    assert not network.connections


def test_unless_that_is_allowed(library_with, web, network):
    web.serve("/a", FILE)
    assert opened(library_with(allow_private_addresses=True), "http://[::1]:81/a").tokens == 64
    assert network.connections == [("::1", 81)]
    assert web.requests[0][1]["Host"] == "[::1]:81"


def test_it_connects_to_the_address_that_it_checked(library, web, network):
    answers = iter([[network.PUBLIC], ["127.0.0.1"]])
    network.resolve = lambda *_: next(answers)
    web.serve("/caf%C3%A9%20%2F.png?a=b%20c", FILE)
    assert opened(library, "HTTP://Bücher.test/café %2F.png?a=b c#part").digest == opened(library, FILE).digest
    assert network.connections == [(network.PUBLIC, 80)]
    assert web.requests[0][1]["Host"] == "xn--bcher-kva.test"


def test_other_addresses_are_tried_with_the_families_in_turn(library, network):
    network.names["example.test"] = ["2600::1", "2600::2", "2600::3", "2600::4", "1.1.1.1"]
    assert refusal(library, URL) == "media_fetch_failed: the download from example.test failed: Connection refused"
    assert [address for address, _ in network.connections] == ["2600::1", "1.1.1.1", "2600::2", "2600::3"]


def test_proxy_variables_are_ignored(library, web, network, monkeypatch):
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{web.server_port}")
    web.serve("/a", FILE)
    opened(library, URL)
    assert network.connections == [(network.PUBLIC, 80)]
    assert web.requests[0][0] == "/a"


def test_three_redirects_are_followed(library, web):
    for path, status, location in (
        ("/a", 301, "b"),
        ("/b", 303, "//example.test:8/c"),
        ("/c", 308, "/d"),
        ("/z", 302, URL),
    ):
        web.serve(path, status=status, Location=location)
    web.serve("/d", FILE)
    assert opened(library, URL).tokens == 64
    assert "redirects more than 3 times" in refusal(library, "http://example.test/z")


@pytest.mark.parametrize(
    ("location", "cause"),
    [
        ("http://inside.test/b", "non-public address"),
        ("http://127.0.0.1/b", "non-public address"),
        ("/b", "non-public address"),  # the same name, which has moved
        ("file:///b", "other than an http(s) URL"),
        ("data:;base64,AAAA", "other than an http(s) URL"),
    ],
)
def test_every_redirect_is_checked_again(library, web, network, location, cause):
    def redirect(handler):
        network.names |= {"example.test": ["127.0.0.1"], "inside.test": ["10.0.0.1"]}
        handler.reply(status=302, Location=location)

    web.routes["/a"] = redirect
    assert cause in refusal(library, URL)
    assert len(network.connections) == 1


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        *[
            (url, "URL is not valid")
            for url in ("http://", "http://[::1/", "http://a:99999/", "http://a b/", "http://a..b")
        ],
        ("http://me:secret@example.test/", "user name or password"),
        ("http://unknown.test/", "media_fetch_failed: unknown.test cannot be resolved"),
    ],
)
def test_bad_urls(library, network, url, cause):
    assert cause in refusal(library, url)
    assert not network.connections


def test_a_url_cannot_add_a_header(library, web):
    web.serve("/aEvil:%201", FILE)
    opened(library, URL + "\r\nEvil: 1")
    assert "Evil" not in web.requests[0][1]


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_tls_checks_the_urls_name(library, web, network, tmp_path):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out certificate"
    names = "-subj /CN=example.test -addext subjectAltName=DNS:example.test"
    subprocess.run(f"{command} {names}".split(), cwd=tmp_path, check=True, capture_output=True)
    web.tls, asked = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    web.tls.load_cert_chain(tmp_path / "certificate", tmp_path / "key")
    web.tls.sni_callback = lambda _socket, name, _context: asked.append(name)
    web.serve("/a", FILE)
    network.names["other.test"] = [network.PUBLIC]

    assert "certificate is not trusted" in refusal(library, "https://example.test/a")
    network.tls.load_verify_locations(tmp_path / "certificate")
    assert opened(library, "https://example.test/a").tokens == 64
    assert "Hostname mismatch" in refusal(library, "https://other.test/a")
    assert asked == ["example.test", "example.test", "other.test"]
    assert set(network.connections) == {(network.PUBLIC, 443)}


CHUNKED = {"Content_Length": None, "Transfer_Encoding": "chunked"}


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (FILE, {"Content_Length": None}),
        (b"5\r\n%b\r\n%x\r\n%b\r\n0\r\n\r\n" % (FILE[:5], len(FILE) - 5, FILE[5:]), CHUNKED),
        (gzip.compress(FILE), {"Content_Encoding": "gzip"}),
        (FILE, {"Content_Encoding": "utf-8", "Content_Type": "text/plain"}),
    ],
    ids=["until closed", "chunked", "gzip", "mislabelled"],
)
def test_framings(library, web, body, headers):
    web.serve("/a", body, **headers)
    assert opened(library, URL).digest == opened(library, FILE).digest


@pytest.mark.parametrize(
    ("body", "headers", "cause"),
    [
        (b"", {"status": 404}, "media_fetch_failed: example.test answered with status 404"),
        (b"abc", {"Content_Length": 4}, "ended early"),
        (b"9\r\nabc", CHUNKED, "ended early"),
        (b"\x1f\x8b", {"Content_Encoding": "gzip"}, "ended early"),
        (b"abc", {"Content_Encoding": "gzip"}, "malformed"),
        (b"abc", {"Content_Encoding": "br"}, "unsupported Content-Encoding 'br'"),
        (b"", {"Content_Length": 1 << 40}, "media_budget_exceeded: it is larger than the limit of 256 MiB"),
    ],
)
def test_bad_replies(library, web, body, headers, cause):
    web.serve("/a", body, **headers)
    assert cause in refusal(library, URL)


def test_what_another_protocol_says_is_not_repeated(library, web):
    web.routes["/a"] = lambda handler: handler.wfile.write(b"SSH-2.0-secret\r\n")
    assert refusal(library, URL).endswith("failed: the reply is malformed")


def endless(start, piece, pause=0.0):
    def route(handler):
        handler.wfile.write(start)
        while True:
            handler.wfile.write(piece)
            time.sleep(pause)

    return route


OK = b"HTTP/1.1 200 OK\r\n"


@pytest.mark.parametrize("start", [b"", OK + b"Slow: ", OK + b"\r\n"], ids=["status", "header", "body"])
def test_dripping_does_not_put_off_the_deadline(library_with, web, start):
    web.routes["/a"] = endless(start, b"x", 0.01)
    assert refusal(library_with(download_seconds=0.2), URL) == "media_fetch_timeout: its download took more than 0.2 s"


def test_nor_does_a_silent_resolver_or_a_queue(library_with, network):
    library, over = library_with(download_seconds=0.2), threading.Event()
    network.resolve = lambda *_: over.wait(60) and []
    futures = [library.open(Source("image", f"{URL}{number}")) for number in range(200)]
    assert {future.exception(60).code for future in futures} == {"media_fetch_timeout"}
    assert sum(thread.name == "ninfer-resolve" for thread in threading.enumerate()) < 100
    over.set()


def test_a_connection_that_times_out(library, network):
    def connect(_address, _port, seconds):
        assert seconds == 5
        raise TimeoutError

    network.connect = connect
    assert refusal(library, URL) == "media_fetch_timeout: connecting to example.test timed out"


@pytest.mark.parametrize(
    ("start", "piece", "cause"),
    [
        (OK + b"\r\n", bytes(1 << 16), "larger than the limit"),
        (OK + b"Transfer-Encoding: chunked\r\n\r\n", b"1000\r\n" + bytes(4096) + b"\r\n", "larger than the limit"),
        (OK + b"Transfer-Encoding: chunked\r\n\r\n0\r\n", b"Trailer: " + b"x" * 4096 + b"\r\n", "far more than"),
        (b"", b"HTTP/1.1 100 Continue\r\nA: " + b"x" * 4096 + b"\r\n\r\n", "media_fetch_failed"),
        (OK + b"Content-Encoding: gzip\r\n\r\n" + gzip.compress(bytes(32 << 20)), b"x", "larger than the limit"),
    ],
    ids=["body", "chunks", "trailers", "interim replies", "gzip"],
)
def test_endless_replies_end_in_bounded_memory(library_with, web, start, piece, cause):
    library = library_with(max_file_size=1 << 20)
    web.routes["/a"] = endless(start, piece)
    tracemalloc.start()
    try:
        assert cause in refusal(library, URL)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()
    assert library.live_bytes == library.cached_bytes == 0


@pytest.fixture
def stalled(web):
    """The first request for /a gets no answer. Gives events: it has arrived, and its client has hung up."""
    arrived, dropped = threading.Event(), threading.Event()

    def route(handler):
        web.serve("/a", FILE)
        arrived.set()
        handler.rfile.read(1)
        dropped.set()

    web.routes["/a"] = route
    return arrived, dropped


def test_cancelling_hangs_up_but_spares_another_request_for_the_url(library_with, stalled):
    library, (arrived, dropped) = library_with(download_seconds=600), stalled
    first = library.open(Source("image", URL))
    assert arrived.wait(60)
    second = library.open(Source("image", URL))
    assert opened(library, FILE).tokens == 64  # the download holds up nothing else
    assert first.cancel() and dropped.wait(60)
    assert second.result(60).tokens == 64


def test_closing_hangs_up(library_with, stalled):
    library, (arrived, dropped) = library_with(download_seconds=600), stalled
    before = library.open(Source("image", URL))
    assert arrived.wait(60)
    library.close()
    assert dropped.wait(60)
    for future in (before, library.open(Source("image", FILE))):
        with pytest.raises(NInferError, match="closed"):
            future.result(60)


def test_one_download_serves_every_request_of_a_tenant(library, web):
    web.serve("/a", FILE)
    futures = [library.open(Source("image", URL, detail)) for detail in ("low", "high") * 4]
    assert len({future.result(60).digest for future in futures}) == 2
    assert len(web.requests) == 1
    opened(library, URL, salt="another")
    assert len(web.requests) == 2


@pytest.mark.parametrize(
    ("control", "seconds"), [("no-store", 0), ("max-age=20", 21), ("max-age=9999", 61), (None, 61)]
)
def test_a_new_turn_fetches_a_stale_url_and_an_earlier_one_does_not(library, web, monkeypatch, control, seconds):
    web.serve("/a", FILE, Cache_Control=control)
    first, now = opened(library, URL).digest, time.monotonic
    web.serve("/a", OTHER)
    monkeypatch.setattr(time, "monotonic", lambda: now() + seconds)
    assert opened(library, URL, earlier_turn=True).digest == first
    assert len(web.requests) == 1
    assert opened(library, URL).digest == opened(library, OTHER).digest


def test_failures_are_not_remembered(library, web):
    for status in (503, 200):
        web.serve("/a", b"<html>later", status)
        refusal(library, URL, earlier_turn=True)
    web.serve("/a", FILE)
    assert opened(library, URL, earlier_turn=True).tokens == 64


def test_the_cache_keeps_what_was_used_last(library_with, web):
    library = library_with(cache_capacity=len(FILE) * 5 // 2)
    for name in "abacab":
        web.serve(f"/{name}", FILE)
        opened(library, f"http://example.test/{name}", earlier_turn=True)
        assert library.cached_bytes <= library.options.cache_capacity
    assert [path for path, _ in web.requests] == ["/a", "/b", "/c", "/b"]
