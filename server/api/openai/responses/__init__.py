"""The Responses API, whose conversations are lists of items that the server can keep."""
