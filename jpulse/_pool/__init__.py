"""The host side of many live streams: NumPy in, NumPy out."""
