"""Finds the tool calls in a model's text, and writes their arguments as JSON while they are made. It does no I/O."""
