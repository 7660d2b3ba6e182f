"""Experts that do not fit the device: where they live, and which of them it caches."""
