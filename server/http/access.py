"""Who may call the server: holders of the API key, and pages from other origins."""

import hashlib
import hmac
import os

from .messages import HttpError, Request, Response


class ApiKey:
    """Keeps only a digest. Comparing digests takes the same time whatever a guess's length, or how near it is."""

    def __init__(self, key: str) -> None:
        self._digest = hashlib.sha256(os.fsencode(key)).digest()

    def check(self, request: Request) -> None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        offers = [token.lstrip(" ") if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
        digests = [hashlib.sha256(offer.encode("latin-1")).digest() for offer in offers]
        if not sum(hmac.compare_digest(digest, self._digest) for digest in digests):
            message = "the API key is missing or wrong; send it as Authorization: Bearer KEY, or as x-api-key: KEY"
            raise HttpError(401, message, "invalid_api_key", {"www-authenticate": "Bearer"})


def allow_any_origin(request: Request, response: Response) -> None:
    response.headers |= {"access-control-allow-origin": "*", "access-control-expose-headers": "*"}
    if request.method == "OPTIONS" and "allow" in response.headers:
        response.headers |= {
            "access-control-allow-methods": response.headers["allow"],
            # Named one by one, because a wildcard does not cover Authorization.
            "access-control-allow-headers": request.headers.get("access-control-request-headers", "*"),
            "access-control-max-age": "7200",
        }
