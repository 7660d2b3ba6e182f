"""How the page's files are served. These need no browser."""

import pytest

from ..harness import scripted_server
from ..wire import exchange, head


@pytest.fixture(scope="module")
def get():
    with scripted_server(api_key="secret") as served:
        yield lambda path, headers="": exchange(served.port, head(path, headers, "GET"))


@pytest.mark.parametrize(
    ("path", "kind"), [("/", "text/html"), ("/page/main.js", "text/javascript"), ("/page/page.css", "text/css")]
)
def test_the_files_need_no_key_and_carry_a_strict_policy(get, path, kind):
    response = get(path)
    assert (response.status, response.headers.get_content_type()) == (200, kind)
    policy = dict(rule.split(" ", 1) for rule in response.headers["content-security-policy"].split("; "))
    assert policy["default-src"] == policy["frame-ancestors"] == "'none'"
    assert policy["script-src"] == policy["style-src"] == policy["connect-src"] == "'self'"
    assert policy["img-src"] == "'self' data:"


@pytest.mark.parametrize("path", ["/page/", "/page/mainxjs", "/page/../__init__.py", "/page/../v1/models"])
def test_nothing_else_is_public_or_served(get, path):
    assert (get(path).status, get(path, "x-api-key: secret\r\n").status) == (401, 404)
