"""Writes any model as a compressed-tensors checkpoint, and describes a model without loading it."""
