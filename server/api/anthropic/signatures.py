"""The signatures of thinking blocks. They prove nothing, but clients replay them, so one can carry omitted text."""

import base64

_MARK = b"ninfer1:"


def sign(omitted: str = "") -> str:
    return base64.b64encode(_MARK + omitted.encode()).decode()


def omitted_text(signature: str) -> str:
    """Nothing, if the signature is another server's or is damaged."""
    try:
        payload = base64.b64decode(signature, validate=True)
        return payload.removeprefix(_MARK).decode() if payload.startswith(_MARK) else ""
    except ValueError:
        return ""
