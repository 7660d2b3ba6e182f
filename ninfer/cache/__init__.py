"""The memory that sequences keep between steps. This package knows its sizes, and nothing of its meaning."""
