"""HTTP/1.1 on asyncio and httptools. It knows nothing of models."""
