"""Whole-signal functions that have streaming rules of their own."""
