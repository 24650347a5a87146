"""Makes changes wholly or not at all, whenever a signal's handler raises.

CPython runs a handler only when a Python function starts, when a loop goes round, and when a call into C
returns. So a change is planned first, with nothing visible touched, and then made by a list of calls into C
that one instruction runs. Nothing on the way back to the caller is such a point, provided that each function
on that way ends with `return` of a plain call, with no `*args`.
"""

import _signal  # `signal` itself wraps each result in an enum, which would take 50 µs of every turn.
import itertools
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any

Step = tuple[Any, ...]  # A function written in C, and its arguments.

_SIGNALS = sorted(_signal.valid_signals())


def change[T](lock: Any, plan: Callable[[], tuple[T, Sequence[Step]]]) -> T:
    """Under the lock, has `plan` give a result and its steps, and runs them. If it raises, none ran."""
    held: list[bool] = []
    try:
        held += map(operator.call, [lock.acquire])
        result, steps = plan()
        _ = [*itertools.starmap(operator.call, [*steps, (lock.release,)])]
    except BaseException:
        if held:
            lock.release()
        raise
    return result


def uninterrupted(function: Callable[[], None]) -> None:
    """Runs Python code that cannot be undone, such as a donating call. Handlers run afterwards."""
    if threading.current_thread() is not threading.main_thread():
        return function()
    numbers = list(itertools.compress(_SIGNALS, map(callable, map(_signal.getsignal, _SIGNALS))))
    handlers = list(map(_signal.getsignal, numbers))
    caught: dict[int, Any] = {}
    try:
        try:
            _ = [*map(_signal.signal, numbers, itertools.repeat(caught.__setitem__))]
            function()
        finally:
            _ = [*map(_signal.signal, numbers, handlers)]
    except BaseException:
        # A handler that was put back may have raised before the others were.
        _ = [*map(_signal.signal, numbers, handlers)]
        raise
    finally:
        for number, frame in caught.items():
            handlers[numbers.index(number)](number, frame)
