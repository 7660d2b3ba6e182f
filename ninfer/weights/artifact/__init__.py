"""Reads .ninfer artifacts as they are: docs/artifacts.md describes them."""
