"""The dashboard at `/`: static files, which call the same routes as any other client."""

import re
from functools import partial
from pathlib import Path

from ..http.messages import Request, Response
from ..http.routing import Handler

_TYPES = {
    ".css": "text/css; charset=utf-8",
    ".html": "text/html; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
}
# The scripts never parse model text as markup. Were that to change, the browser would refuse.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {"content-security-policy": _POLICY, "x-content-type-options": "nosniff", "cache-control": "no-cache"}
_FILES = {
    "/" if file.name == "index.html" else f"/page/{file.name}": file
    for file in Path(__file__).with_name("static").iterdir()
    if file.suffix in _TYPES
}


def routes() -> dict[str, dict[str, Handler]]:
    """Each file is a route of its own and is read now, so that no request names a path on the disk."""
    return {
        re.escape(path): {"GET": partial(_send, file.read_bytes(), _TYPES[file.suffix])}
        for path, file in _FILES.items()
    }


def is_public(path: str) -> bool:
    """A browser cannot send a key until the page has asked for one. The files are the same on every server."""
    return path in _FILES


async def _send(content: bytes, content_type: str, _: Request) -> Response:
    return Response(200, content, {"content-type": content_type, **_HEADERS})
