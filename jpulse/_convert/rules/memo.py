"""Recursion over a function's values, however deep the function is."""

import threading
from collections.abc import Callable, Hashable
from typing import Any

_DEEPEST = 24  # Each level takes about ten of Python's frames.


class _Depth(threading.local):
    levels = 0


_depth = _Depth()


class _Postponed(Exception):
    """Unwinds the stack, so that its arguments can be worked out first."""


def memoized(table: dict[Any, Any], key: Hashable, compute: Callable[[], Any]) -> Any:
    """`compute()`, kept in the table. If it is cut short by a deep recursion, it is begun again later."""
    if key in table:
        return table[key]
    if _depth.levels >= _DEEPEST:
        raise _Postponed(table, key, compute)
    if _depth.levels:
        _fill(table, key, compute)
        return table[key]
    pending: list[Any] = [(table, key, compute)]
    while pending:
        try:
            _fill(*pending[-1])
            pending.pop()
        except _Postponed as postponed:
            pending.append(postponed.args)
    return table[key]


def _fill(table: dict[Any, Any], key: Hashable, compute: Callable[[], Any]) -> None:
    _depth.levels += 1
    try:
        table[key] = compute()
    finally:
        _depth.levels -= 1
