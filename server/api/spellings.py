"""Refusals from the chat layer, in the field names of whichever API the client speaks."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from ninfer.errors import ContextOverflow, RequestError


@contextmanager
def respelled(spellings: Mapping[str, str] | Callable[[], Mapping[str, str]]) -> Iterator[None]:
    """Makes a refusal name the client's field.

    `spellings` maps paths in the chat layer's request to the client's. A function for that is called only on a refusal.
    """
    try:
        yield
    except RequestError as error:
        spellings = spellings() if callable(spellings) else spellings
        field = error.field or ""
        prefixes = [field[: boundary.start()] for boundary in re.finditer(r"[.\[]|$", field)]
        if known := next((prefix for prefix in reversed(prefixes) if prefix in spellings), None):
            error.field = spellings[known] + field.removeprefix(known)
            if not isinstance(error, ContextOverflow):  # clients know that one by its wording
                error.args = (str(error).replace(field, error.field, 1),)
        raise
