"""Where an item comes from, and how it is to be read."""

from dataclasses import dataclass, field
from os import PathLike
from typing import TYPE_CHECKING

from .preprocessing import Kind

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True)
class Base64:
    """A file's bytes as bare base64, which a string alone could not tell from a path."""

    text: str = field(repr=False)


@dataclass(frozen=True)
class Source:
    kind: Kind
    # A string is a data URI, an http(s) URL, or a file URL or path under the root. A Path may be anywhere: no JSON
    # can hold one, so it comes from the program's own user.
    location: "str | Base64 | bytes | PathLike[str] | Image" = field(repr=False)
    detail: str = "auto"
    # The model has already answered it, so its URL stands for what was fetched then, however long ago.
    earlier_turn: bool = False
    salt: str = ""  # cached work is found only with the same salt, so timing tells nothing of another tenant's files
