"""`assert_streams` catches a planted fault of each kind."""

import jax
import jax.numpy as jnp
import pytest

import jpulse
from jpulse.testing import assert_streams


def running_sum(total, chunk):
    sums = total + jnp.cumsum(chunk)
    return sums[-1], sums


def check(step=running_sum, init=lambda: jnp.zeros(()), change=lambda stream: stream):
    convert = lambda fn, pulse: change(jpulse.from_step(init, step, pulse))
    assert_streams(jnp.cumsum, jpulse.Pulse((2,)), convert=convert, pulses=(1, 2))


class Tampered:
    def __init__(self, stream, **changes):
        vars(self).update(changes, _stream=stream)

    def __getattr__(self, name):
        return getattr(self._stream, name)


def lanes_with(name, wrap):
    def change(stream):
        lanes = stream.lanes(3)
        return Tampered(stream, lanes=lambda n: Tampered(lanes, **{name: wrap(getattr(lanes, name))}))

    return change


def leaking(step):
    return lambda state, x, **options: step(state, x + 0 * x.sum(0, keepdims=True), **options)


def never_pausing(step):
    return lambda state, x, seats, length: step(state, x, seats=jnp.array([2, 1, 0]), length=length)


def ignoring_pulses(step):
    return lambda state, x, length, pulses=None: step(state, x, length=length)


def scaling_reset(reset):
    return lambda state, ids: jax.tree.map(lambda x: x.at[ids].multiply(0), state)


FAULTS = {
    "forgets between chunks": ("values", {"step": lambda total, chunk: (total, jnp.cumsum(chunk))}),
    "right at one pulse only": ("values", {"step": lambda t, x: (t + x[:2].sum(), running_sum(t, x)[1])}),
    "ignores the end": ("values", {"change": lambda s: Tampered(s, step=lambda *a, length: s.step(*a))}),
    "takes all of a wide chunk": ("widths", {"change": lambda s: Tampered(s, step=ignoring_pulses(s.step))}),
    "wrong after a while": ("long", {"step": lambda t, x: running_sum(jnp.clip(t, -25, 25), x)}),
    "state changes shape": ("state", {"step": lambda t, x: (running_sum(t, x)[1][-1:], t + jnp.cumsum(x))}),
    "state loses its weak type": ("traces", {"init": lambda: jnp.asarray(0.0)}),
    "state is cut off": ("gradients", {"step": lambda t, x: running_sum(jax.lax.stop_gradient(t), x)}),
    "NaN crosses lanes": ("lanes", {"change": lanes_with("step", leaking)}),
    "a paused lane moves": ("lanes", {"change": lanes_with("step", never_pausing)}),
    "reset keeps NaN": ("lanes", {"change": lanes_with("reset", scaling_reset)}),
}


def test_a_sound_stream_passes():
    check()


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(name):
    kind, fault = FAULTS[name]
    with pytest.raises(AssertionError, match=f"^{kind}: "):
        check(**fault)
