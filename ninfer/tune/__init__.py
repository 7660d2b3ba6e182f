"""Finds the settings that suit a machine and a model."""
