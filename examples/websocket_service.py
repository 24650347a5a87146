"""Serves a stream over websockets, on this machine alone: `python examples/websocket_service.py`.

A caller sends binary messages of little-endian float32 samples in [-1, 1], and then the text "end". It gets
the result in the same form, as it becomes known.
"""

import asyncio
import functools

import jax.numpy as jnp
import numpy as np
from websockets import CloseCode, ConnectionClosed
from websockets.asyncio.server import serve

import jpulse

PULSE, LONGEST_MESSAGE = 160, 2**16


def limiter(x):
    level = jpulse.linear_recurrence(0.99, 0.01 * jnp.abs(x))
    return x / jnp.maximum(4 * level, 1)


def samples(message):
    """Bytes do not say what they hold, but those of another dtype soon decode to values out of range."""
    x = np.frombuffer(message, "<f4") if isinstance(message, bytes) and len(message) % 4 == 0 else None
    if x is None or not (np.abs(x) <= 1).all():
        raise ValueError("Send float32 samples in [-1, 1].")
    return x


async def listen(socket, handle):
    while (message := await socket.recv()) != "end":
        await handle.awrite(samples(message))
    handle.end()


async def answer(socket, handle):
    async for frames in handle:
        await socket.send(frames.tobytes())
    await socket.close()


async def call(pool, socket):
    try:
        with pool.open() as handle:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(listen(socket, handle))
                tasks.create_task(answer(socket, handle))
    except* jpulse.PoolFull:
        await socket.close(CloseCode.TRY_AGAIN_LATER)
    except* ValueError as errors:
        await socket.close(CloseCode.INVALID_DATA, str(errors.exceptions[0])[:100])
    except* ConnectionClosed:
        pass


def service(pool, port):
    return serve(functools.partial(call, pool), "127.0.0.1", port, max_size=LONGEST_MESSAGE, backlog=1024)


def make_pool(lanes=256):
    stream = jpulse.pulsify(limiter, jpulse.Pulse(PULSE))
    return jpulse.Pool(stream, lanes=lanes, pulse_counts=(1, 16), max_pulses=256)


async def main():
    with make_pool().serving() as pool:
        async with service(pool, 8765) as server:
            await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
