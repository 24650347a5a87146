"""Converts a function, trying longer traces or a declared multiple before it gives a refusal."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jpulse._convert.passes.fitting import divisors
from jpulse._convert.refusal import Refusal
from jpulse._convert.search import FARTHEST, NoLength, Search
from jpulse._convert.trace.tracer import Tracer, first_line
from jpulse._stream.arguments import Signature
from jpulse._types import STREAMED, NotStreamable, role
from jpulse.pallas.primitive import Implementation


def settle(fn: Callable[..., Any], arguments: Sequence[Any], implementation: Implementation) -> Search:
    """A search that has found the graph of `fn`."""
    tracer = Tracer(fn, Signature(arguments), implementation)
    try:
        return _settle(tracer)
    except Refusal as refusal:
        if refusal.provisional and (multiple := _multiple_that_would_do(fn, arguments, tracer.signature)):
            refusal.repair = (
                f"declare that the signal is zero-padded to a multiple of {multiple}, "
                f"with Pulse(..., multiple={multiple})"
            )
        raise


def public(refusal: Refusal, fn: Callable[..., Any]) -> NotStreamable:
    """The error that users see. If no operation of theirs is to blame, it shows where the function begins."""
    if refusal.site is None or refusal.site.line() is None:
        refusal.line = refusal.line or first_line(fn)
    return refusal.public()


def _settle(tracer: Tracer) -> Search:
    """Short traces are cheap, but a long pad or window hides in them. So it tries longer ones in turn."""
    shortest, first = max(64, 8 * tracer.signature.frames), None
    error: Exception | None = None
    while True:
        search = Search(tracer, shortest)
        try:
            return search.run()
        except Refusal as refusal:
            first = first or refusal
            longer = search.next_shortest() if refusal.provisional else None
            if longer is None:
                # Nothing is learned from a function's raising at ever greater lengths.
                raise (first if refusal.provisional and refusal.site is None else refusal) from None
        except NoLength as failure:
            error = error or failure.error
            longer = 16 * shortest if shortest < FARTHEST // 16 and failure.may_be_too_short else None
            if longer is None:
                raise first or error from None
        shortest = longer


def _multiple_that_would_do(
    fn: Callable[..., Any], arguments: Sequence[Any], signature: Signature
) -> int | None:
    position = [role(argument) for argument in arguments].index(STREAMED)

    def period_with(multiple: int) -> int | None:
        (first, *rest), tree = jax.tree.flatten(arguments[position])
        changed = jax.tree.unflatten(tree, [dataclasses.replace(first, multiple=multiple), *rest])
        tracer = Tracer(fn, Signature([*arguments[:position], changed, *arguments[position + 1 :]]), None)
        try:
            return Search(tracer, max(64, 8 * signature.frames)).run().domain.fit.period
        except (Refusal, NoLength):
            return None

    if signature.pulses[0].multiple % signature.frames == 0 or not (period := period_with(signature.frames)):
        return None
    fewer = [m for m in divisors(signature.frames)[:-1] if m % period == 0 and m > 1]
    return next((m for m in fewer[:4] if period_with(m)), signature.frames)
