"""The conditions that a server is expected to catch."""


class PoolFull(RuntimeError):
    """Every lane of the pool holds an open stream."""


class BufferFull(RuntimeError):
    """A write does not fit in the stream's buffer. None of it was written."""


class PoolBroken(RuntimeError):
    """An error on the device took the streams' states with it. What they had given can still be read."""
