"""Benchmarks of jpulse beside its peers. Run `python -m benchmarks --help`."""
