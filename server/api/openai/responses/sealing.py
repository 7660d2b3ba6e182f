"""`encrypted_content`, which is all that some clients replay of a reasoning item.

The same item has the text in the clear, so there is nothing to hide, and an encoding outlives the server's restarts.
"""

import base64

_PREFIX = "ninfer:"


def seal(reasoning: str) -> str:
    return _PREFIX + base64.b64encode(reasoning.encode()).decode()


def unseal(sealed: str) -> str:
    """What another server sealed is dropped."""
    try:
        return base64.b64decode(sealed.removeprefix(_PREFIX)).decode() if sealed.startswith(_PREFIX) else ""
    except ValueError:
        return ""
