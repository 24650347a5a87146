import asyncio
import itertools

import numpy as np
import pytest
from websockets import CloseCode, ConnectionClosedError
from websockets.asyncio.client import connect

from examples import websocket_service


def limited(x):
    levels = itertools.accumulate((0.01 * np.abs(x)).tolist(), lambda level, new: 0.99 * level + new)
    return x / np.maximum(4 * np.array(list(levels)), 1)


async def client(port, number, others_are_done):
    rng, kind = np.random.default_rng(number), number % 10
    x = rng.uniform(-1, 1, 80_000 if kind == 0 else rng.integers(1, 4000)).astype("f")
    pieces = [piece.tobytes() for piece in np.array_split(x, len(x) // rng.integers(100, 900) + 1)]
    async with connect(f"ws://127.0.0.1:{port}", proxy=None, open_timeout=60, max_queue=1) as socket:
        if kind in (1, 2):
            noise = rng.uniform(-1, 1, 500)
            await socket.send((noise if kind == 1 else (30000 * noise).astype(np.int16)).tobytes())
            with pytest.raises(ConnectionClosedError, match="float32"):
                await socket.recv()
            assert socket.close_code == CloseCode.INVALID_DATA
            return

        async def speak():
            for index, piece in enumerate(pieces):
                await socket.send(piece)
                if kind == 3 and index == 0:
                    await others_are_done.wait()
            if kind != 4:
                await socket.send("end")

        speaking = asyncio.create_task(speak())
        if kind == 4:
            await speaking
            return socket.transport.abort()
        if kind == 0:
            await others_are_done.wait()
        got = np.frombuffer(b"".join([message async for message in socket]), "f")
        await speaking
    np.testing.assert_allclose(got, limited(x), atol=1e-5)


@pytest.mark.slow
def test_200_clients_of_whom_some_stall_vanish_or_send_the_wrong_dtype():
    """By last digit: 0 stops reading, 1 and 2 send other dtypes, 3 stops writing, and 4 vanishes."""

    async def main(pool):
        async with websocket_service.service(pool, 0) as server, asyncio.timeout(120):
            port, others_are_done = server.sockets[0].getsockname()[1], asyncio.Event()
            clients = [asyncio.create_task(client(port, number, others_are_done)) for number in range(200)]
            await asyncio.gather(*(task for number, task in enumerate(clients) if number % 10 not in (0, 3)))
            others_are_done.set()
            await asyncio.gather(*clients)

    with websocket_service.make_pool().serving() as pool:
        asyncio.run(main(pool))
    assert pool.open_count == 0
