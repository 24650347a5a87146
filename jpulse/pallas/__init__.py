"""Pallas kernels on the Mosaic GPU backend, each with an XLA twin."""
