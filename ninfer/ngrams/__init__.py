"""The table of n-gram embeddings, which stays in host memory or on disk."""
