"""The routes. Each protocol maps to one ChatRequest, and from one stream of deltas."""
