"""What one client, or all of them together, may take. Each limit is far above what real clients need."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    max_head: int = 64 << 10
    max_body: int = 384 << 20
    max_buffered: int = 2 << 30  # the bodies of all unanswered requests together
    max_connections: int = 1024
    max_surplus: int = 4096  # further connections that are held just long enough to be told so

    idle_seconds: float = 600.0  # agents reuse a connection after minutes of running a tool
    read_seconds: float = 30.0  # the longest pause within a request, and the furthest it may fall behind `min_rate`
    min_rate: float = 4096.0  # bytes a second
    write_seconds: float = 60.0  # the longest that a client may take none of its response
    linger_seconds: float = 5.0  # for a client to read a last response while it is still sending
    heartbeat_seconds: float = 5.0
    drain_seconds: float = 30.0
