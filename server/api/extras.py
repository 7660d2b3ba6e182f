"""What every API adds to its own account of a finished reply. The official SDKs keep such fields as they are."""

from dataclasses import asdict
from typing import Any

from ninfer.chat.reply import Reply

from .timings import timings


def extras(reply: Reply) -> dict[str, Any]:
    return {"timings": timings(reply), **constraint(reply)}


def constraint(reply: Reply) -> dict[str, Any]:
    return {"constraint": asdict(reply.constraint)} if reply.constraint else {}
