"""Pretrained models as whole-signal functions. They need the `models` extra."""
