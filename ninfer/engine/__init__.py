"""Tokens in, tokens out: memory planning, scheduling and running steps."""
