"""Conversion of a whole-signal function into a stream."""
