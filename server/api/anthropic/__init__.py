"""Anthropic's Messages API."""

from .endpoints import routes

__all__ = ["routes"]
