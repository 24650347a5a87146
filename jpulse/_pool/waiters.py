"""Threads and coroutines that sleep until something changes for a lane."""

import asyncio
import collections
import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jpulse._pool import atomic

TURNER = -1  # In place of a lane: whoever waits for any stream to be ready.

Plan = Callable[[], tuple[Any, Sequence[atomic.Step]]]

_NOT_YET = object()


class Waiters:
    """Whoever plans a change wakes them, so that they ask again once it is made. Waking twice is harmless."""

    def __init__(self, lock: Any) -> None:
        self._lock = lock
        self.by_lane: dict[int, set[Any]] = {}

    def wake(self, lanes: Iterable[int]) -> None:
        """The caller holds the lock."""
        futures = collections.defaultdict(list)
        for lane in self.by_lane.keys() & lanes:
            for waiter in self.by_lane[lane]:
                if isinstance(waiter, asyncio.Future):
                    futures[waiter.get_loop()].append(waiter)
                else:
                    waiter.put(None)
        for loop, listed in futures.items():
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(_resolve, listed)

    def change(self, lane: int, must_wait: Callable[[], Any], plan: Plan, timeout: float | None) -> Any:
        """Makes a change once it need not wait, or else when the time is up."""
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout is a number of seconds, or None for no limit, not {timeout}.")
        seconds = threading.TIMEOUT_MAX if timeout is None else min(timeout, threading.TIMEOUT_MAX)
        deadline = time.monotonic() + seconds
        while seconds > 0:
            bell: Any = queue.SimpleQueue()
            try:
                result = atomic.change(self._lock, self._attempt(lane, bell, must_wait, plan))
                if result is not _NOT_YET:
                    return result
                bell.get(timeout=seconds)
            except queue.Empty:
                pass
            except BaseException:
                self._leave(lane, bell)
                raise
            self._leave(lane, bell)
            seconds = min(deadline - time.monotonic(), seconds)
        return atomic.change(self._lock, plan)

    async def achange(self, lane: int, must_wait: Callable[[], Any], plan: Plan) -> Any:
        """`change` for a coroutine. If it is cancelled, nothing has changed."""
        while True:
            future = asyncio.get_running_loop().create_future()
            result = atomic.change(self._lock, self._attempt(lane, future, must_wait, plan))
            if result is not _NOT_YET:
                return result
            try:
                await future
            finally:
                self._leave(lane, future)

    def _attempt(self, lane: int, waiter: Any, must_wait: Callable[[], Any], plan: Plan) -> Plan:
        def attempt() -> tuple[Any, Sequence[atomic.Step]]:
            if not must_wait():
                return plan()
            self.by_lane.setdefault(lane, set()).add(waiter)
            return _NOT_YET, ()

        return attempt

    def _leave(self, lane: int, waiter: Any) -> None:
        with self._lock:
            waiters = self.by_lane.get(lane, set())
            waiters.discard(waiter)
            if not waiters:
                self.by_lane.pop(lane, None)


def _resolve(futures: Sequence[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
