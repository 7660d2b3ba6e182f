import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ninfer_server.http.framing import Interim, RequestReader
from ninfer_server.http.limits import Limits
from ninfer_server.http.messages import Request

PIPELINE = (
    b"GET /v1/models/a%2Fb?x=1 HTTP/1.1\r\nAccept: a\r\nACCEPT: b\r\n\r\n"
    b"POST /sized HTTP/1.1\r\nContent-Length: 2\r\nExpect: 100-continue\r\n\r\nhi"
    b"POST /chunked HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n2;x=y\r\nbc\r\n0\r\nLate: 1\r\n\r\n"
    b"POST /h2c HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n"
    b"Transfer-Encoding: chunked\r\n\r\n1\r\nz\r\n0\r\n\r\n"
    b"GET /last HTTP/1.1\r\nConnection: close\r\n\r\n"
    b"GET /ignored HTTP/1.1\r\n\r\n"
)


def read(data, cuts=(), max_body=100):
    reader, edges = RequestReader(Limits(max_body=max_body), lambda _: None), [0, *sorted(cuts)]
    return [
        event for start, end in zip(edges, [*edges[1:], None], strict=True) for event in reader.feed(data[start:end])
    ]


@settings(deadline=None)
@given(st.lists(st.integers(0, len(PIPELINE))) | st.just(range(len(PIPELINE))))
def test_a_pipeline_reads_the_same_however_it_is_cut(cuts):
    assert read(PIPELINE, cuts) == [
        Request("GET", "/v1/models/a/b", {"accept": "a, b"}, query={"x": "1"}),
        Interim.CONTINUE,
        Request("POST", "/sized", {"content-length": "2", "expect": "100-continue"}, b"hi"),
        Request("POST", "/chunked", {"transfer-encoding": "chunked"}, b"abc"),
        Request("POST", "/h2c", {"connection": "Upgrade", "transfer-encoding": "chunked"}, b"z"),
        Request("GET", "/last", {"connection": "close"}, keep_alive=False),
    ]


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"\x16\x03\x01 a TLS hello", 400),
        (b"CONNECT localhost:1 HTTP/1.1\r\n\r\n", 400),
        (b"POST / HTTP/1.1\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n", 400),
        (b"POST / HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\n", 400),
        (b"POST / HTTP/1.1\r\nTransfer-Encoding: gzip, chunked\r\n\r\n", 400),
        (b"POST / HTTP/1.1\r\nContent-Length: 101\r\nExpect: 100-continue\r\n\r\n", 413),
        (b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n" + b"1\r\nx\r\n" * 101, 413),
        (b"GET / HTTP/1.1\r\nEndless: " + b"x" * 100_000, 431),
        (b"GET / HTTP/1.1\r\n" + b"a: b\r\n" * 20_000 + b"\r\n", 431),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_fault_follows_the_good_requests_and_ends_the_input(data, status):
    good, refusal = read(b"GET / HTTP/1.1\r\n\r\n" + data + b"GET / HTTP/1.1\r\n\r\n")
    assert (good.path, refusal.error.status) == ("/", status)


def test_only_the_rest_of_a_sized_body_is_promised():
    reader = RequestReader(Limits(), lambda _: None)
    pieces = [b"POST / HTTP/1.1\r\nContent-Length: 9\r\n", b"\r\nab", b"cde"]
    pieces += [b"fghiPOST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n9\r\nab"]
    assert [(len(reader.feed(piece)), reader.promised) for piece in pieces] == [(0, 0), (0, 7), (0, 4), (1, 0)]


def test_a_large_body_and_a_long_connection_are_not_taken_for_a_large_head():
    data = b"POST / HTTP/1.1\r\nContent-Length: 200000\r\n\r\n" + bytes(200_000) + b"GET / HTTP/1.1\r\n\r\n" * 5000
    assert [len(request.body) for request in read(data, max_body=200_000)] == [200_000] + [0] * 5000
