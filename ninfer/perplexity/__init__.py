"""How well a model predicts text, alone or against a second configuration."""
