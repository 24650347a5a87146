"""What a chain is: fused regions and products with the weights, each on the results of earlier ones."""

from typing import Any, NamedTuple

import jax

from jpulse.pallas.fused.region import Region


class Linear(NamedTuple):
    """`x @ w.T`, for a packed `w` of `[outputs, inputs]`, with a result of `dtype`.

    A `precision` of None is that of the step.
    """

    inputs: int
    outputs: int
    dtype: Any
    precision: str | None

    def __repr__(self) -> str:
        return f"{self.inputs}x{self.outputs}"


class Link(NamedTuple):
    """One region or product.

    Attributes:
        work: it.
        rows: the chain's values that it takes.
        shared: the chain's shared operands that it takes.
        pays: whether a region by itself is faster as a kernel than in XLA.
    """

    work: Region | Linear
    rows: tuple[int, ...]
    shared: tuple[int, ...]
    pays: bool = True

    @property
    def results(self) -> list[Any]:
        """The type of a frame of each."""
        if isinstance(self.work, Linear):
            return [jax.ShapeDtypeStruct((self.work.outputs,), self.work.dtype)]
        return [jax.ShapeDtypeStruct(y.shape[1:], y.dtype) for y in self.work.results]

    @property
    def has_history(self) -> bool:
        return isinstance(self.work, Region) and self.work.has_history


class Chain(NamedTuple):
    """Its values are the `rows` that it takes, and then each link's results. One link may have a history."""

    rows: int
    links: tuple[Link, ...]
    results: tuple[int, ...]

    def numbered(self) -> list[tuple[Link, range]]:
        """Each link, with the values that it gives."""
        listed, count = [], self.rows
        for link in self.links:
            listed.append((link, range(count, count := count + len(link.results))))
        return listed

    def __repr__(self) -> str:
        return "; ".join(repr(link.work) for link in self.links)
