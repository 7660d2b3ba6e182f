"""One short file for each architecture, over shared layers."""
