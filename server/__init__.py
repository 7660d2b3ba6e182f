"""The HTTP server of NInfer."""
