"""Random programs of raw `lax` primitives, drawn with no regard to whether they can stream.

Each maps `float32[time, 2]` to the same. A piece is drawn first and applied later, since it is traced many
times. Most keep the length, so that they can be nested in control flow.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

LATE = 4500  # Past the traces that patterns are read from.
PIECES, ENDINGS = {}, {}


def piece(weight, table=PIECES):
    return lambda make: table.update({make: weight}) or make


class Draw:
    """Attributes:
    names: the pieces and choices so far.
    is_late: whether anything changes near `LATE` frames.
    """

    def __init__(self, seed):
        self.rng, self.names, self.is_late, self.depth = np.random.default_rng(seed), [], False, 0

    def choice(self, *options):
        chosen = options[self.rng.integers(len(options))]
        if isinstance(chosen, str | int | float):
            self.names.append(str(chosen))
        return chosen

    def named(self, **options):
        return options[self.choice(*options)]

    def rarely(self):
        return self.choice(*[False] * 7, True)

    def threshold(self):
        frames = self.choice(1, 2, 3, 5, 40, LATE, LATE + 77)
        self.is_late |= frames >= LATE
        return frames

    def array(self, *shape):
        return (self.rng.normal(size=shape) / 2).astype("f")

    def one(self, table=PIECES):
        makers = [make for make in table if self.depth < 2 or make not in NESTING]
        weights = np.array([table[make] for make in makers], float)
        make = makers[self.rng.choice(len(makers), p=weights / weights.sum())]
        self.names.append(f"<{make.__name__}")
        self.depth += 1
        made = make(self)
        self.depth -= 1
        self.names.append(">")
        return made

    def program(self):
        steps = [self.one() for _ in range(self.rng.integers(1, 3))]
        if self.rng.random() < 0.35:
            steps.insert(self.rng.integers(len(steps) + 1), self.one(ENDINGS))

        def program(x):
            for step in steps:
                x = step(x)
            return x

        return program


def real(x):
    return x.astype("f")


def zero(x):
    return np.zeros((), x.dtype)


def along_time(x, before, after, value=0.0, between=0):
    return lax.pad(x, np.float32(value), [(before, after, between), (0, 0, 0)])


def known(draw):
    """From a length, a float for each frame that depends on no argument."""
    xp, k, period = draw.named(jnp=jnp, lax=jnp, numpy=np), draw.threshold(), draw.choice(2, 3, 7)
    expression = draw.named(
        wave=lambda i, n: xp.sin(real(i % 100)),
        periodic=lambda i, n: i % period,
        gate=lambda i, n: i >= k,
        blip=lambda i, n: i == k,
        fade=lambda i, n: xp.clip(real(i) / k, 0, 1),
        wrapped=lambda i, n: real(i % k) / k,
        segments=lambda i, n: i // k % 2,
        before_the_end=lambda i, n: n - i > k,
        centred=lambda i, n: real(i - i.min()) / 64,
        by_last_position=lambda i, n: xp.where(i.max() > k, 2, 1) + 0 * i,
        by_length=lambda i, n: i % period * (1 + (n > k)),
        share=lambda i, n: real(i) / n,
        counted=lambda i, n: xp.cumsum(i % period) % 5,
        reversed=lambda i, n: i[::-1] % period,
        rounded=lambda i, n: xp.floor(real(i) / k) % 3,
    )
    return lambda n: jnp.asarray(real(expression(xp.arange(n), n)))[:, None]


@piece(5)
def elementwise(draw):
    dtype = draw.choice("bfloat16", "float16", "float8_e4m3fn", "int32")
    return draw.named(
        sin=lax.sin,
        tanh=lax.tanh,
        root=lambda x: lax.sqrt(lax.abs(x) + 1),
        logarithm=lambda x: lax.log(lax.abs(x) + 0.5),
        clamp=lambda x: lax.clamp(-0.5, x, 0.7),
        cast=lambda x: real(lax.convert_element_type(3 * lax.tanh(x), dtype)),
        narrowed=lambda x: lax.reduce_precision(x, 5, 3),
        frozen=lambda x: x + lax.stop_gradient(x * x),
    )


@piece(3)
def along_an_axis(draw):
    axis, matrix = 0 if draw.rarely() else 1, draw.array(2, 2)
    spread = lambda y, x: lax.broadcast_in_dim(y, x.shape, (1 - axis,))
    return draw.named(
        reverse=lambda x: lax.rev(x, (axis,)),
        sort=lambda x: lax.sort(x, axis),
        less_the_most=lambda x: x - spread(lax.reduce_max(x, (axis,)), x),
        reduce=lambda x: x + spread(lax.reduce(x, np.float32(0.5), lax.max, (axis,)), x),
        argmax=lambda x: x + spread(real(lax.argmax(x, axis, np.int32)), x),
        product=lambda x: lax.dot(x, matrix),
    )


@piece(3)
def cumulative(draw):
    op = getattr(lax, draw.choice("cumsum", "cummax", "cummin", "cumprod", "cumlogsumexp"))
    axis, reverse = draw.choice(0, 0, 0, 1), draw.rarely()
    return lambda x: op(lax.tanh(x), axis, reverse) / 4


@piece(5)
def with_known(draw):
    operand, how = known(draw), draw.choice("add", "multiply", "select")
    ways = {"add": lax.add, "multiply": lax.mul, "select": lambda x, k: lax.select(k > 0.5, x, lax.cos(x))}
    return lambda x: ways[how](x, jnp.broadcast_to(operand(len(x)), x.shape))


@piece(4)
def shifted(draw):
    k, value, head = draw.choice(1, 2, 5), draw.choice(0.0, 0.7), draw.array(1, 2)
    return draw.named(
        later=lambda x: along_time(x, k, -k, value),
        earlier=lambda x: along_time(x, -k, k, value),
        first_again=lambda x: lax.concatenate([x[:1], x[:-1]], 0),
        last_again=lambda x: lax.concatenate([x[1:], x[-1:]], 0),
        rolled=lambda x: lax.concatenate([x[-1:], x[:-1]], 0),
        first_at_the_end=lambda x: lax.concatenate([x[1:], x[:1]], 0),
        updated=lambda x: lax.dynamic_update_slice(x, head, (k, 0)),
        updated_end=lambda x: lax.dynamic_update_slice(x, head * x[:1], (len(x) - k, 0)),
        dynamic=lambda x: lax.dynamic_slice(along_time(x, 3, 3, value), (k, 0), x.shape),
    )


def _window(draw, size, dilation):
    before = draw.choice(*range((size - 1) * dilation + 1))
    return before, (size - 1) * dilation - before


@piece(4)
def pooled(draw):
    size, dilation, start = draw.choice(2, 3), draw.choice(1, 1, 2), draw.choice("neutral", "neutral", 1.5)
    op, neutral = draw.named(add=(lax.add, 0.0), max=(lax.max, -np.inf), mul=(lax.mul, 1.0))
    pads, start = (_window(draw, size, dilation), (0, 0)), neutral if start == "neutral" else start
    return lambda x: lax.reduce_window(x, start, op, (size, 1), (1, 1), pads, None, (dilation, 1))


def _convolved(x, kernel, stride, pads, up, dilation):
    numbers, groups = ("NTC", "TIO", "NTC"), 2 // kernel.shape[1]
    return lax.conv_general_dilated(x[None], kernel, (stride,), [pads], (up,), (dilation,), numbers, groups)[
        0
    ]


@piece(4)
def convolved(draw):
    size, dilation = draw.choice(2, 3), draw.choice(1, 1, 6)
    kernel, pads = draw.array(size, draw.choice(1, 2), 2), _window(draw, size, dilation)
    return lambda x: 0.3 + _convolved(x, kernel, 1, pads, 1, dilation)


@piece(4)
def indexed(draw):
    xp, k, step = draw.named(jnp=jnp, numpy=np), draw.threshold(), draw.choice(1, 2, -1, -3)
    places = draw.named(
        offset=lambda i, n: i + step,
        clipped=lambda i, n: xp.clip(i + step, 0, n - 1),
        held=lambda i, n: i // 2 * 2,
        swapped=lambda i, n: i ^ 1,
        frozen=lambda i, n: xp.minimum(i, k),
        jump=lambda i, n: i - (i > k),
        looped=lambda i, n: i % k,
        drifting=lambda i, n: xp.round(real(i) * (1 - 0.5 / k)).astype(np.int32),
    )
    mode, how = draw.choice("clip", "fill"), draw.choice("gather", "gather", "add", "max")

    def apply(x):
        at = x.at[places(xp.arange(len(x)), len(x))]
        options = {"mode": mode, "wrap_negative_indices": False}
        return at.get(fill_value=0.5, **options) if how == "gather" else getattr(at, how)(x * x, **options)

    return apply


def _mask(draw):
    xp, left, right, k = (
        draw.named(jnp=jnp, numpy=np),
        draw.choice(1, 3),
        draw.choice(0, 0, 2),
        draw.threshold(),
    )
    band = lambda i, j: (i - j <= left) & (j - i <= right)
    visible = draw.named(
        band=band,
        band_again=band,
        plain=band,
        blocks=lambda i, j: band(i // 2, j // 2),
        past_only=lambda i, j: band(i, j) & (j < i),
        gaps=lambda i, j: band(i, j) & ((i - j) % 2 == 0),
        segments=lambda i, j: band(i, j) & (i // k == j // k),
        widening=lambda i, j: (i == j) | (band(i, j) & (i > k)),
        sinks=lambda i, j: band(i, j) | ((j == 0) & (i > k)),
        in_seconds=lambda i, j: band(i, j) & ((real(i) / 100 < k / 100) | (i == j)),
    )
    return lambda n: visible(xp.arange(n)[:, None], xp.arange(n)[None])


@piece(6)
def masked(draw):
    mask, fill = _mask(draw), draw.choice(-np.inf, -np.inf, -1e30, -1e9, -1e4, -30.0)
    gain, hides_keys = draw.choice(1, 1, 1, 3000), draw.rarely()
    adds, dtype = draw.choice(False, True), draw.choice("f", "f", "f", "bfloat16", "float8_e4m3fn")
    summed = draw.named(
        softmax=lambda scores, x: real(jax.nn.softmax(scores).astype(dtype)) @ x,
        softmax_again=lambda scores, x: jax.nn.softmax(scores) @ x,
        logsumexp=lambda scores, x: x + jax.nn.logsumexp(scores, 1, keepdims=True) / gain,
        exponentials=lambda scores, x: lax.exp(scores / 4) @ x,
        most=lambda scores, x: x + lax.tanh(scores.max(1, keepdims=True)),
    )

    def apply(x):
        scores, visible = gain * lax.tanh(x) @ lax.sin(x).T, mask(len(x))
        scores = scores + jnp.where(visible, 0, fill) if adds else jnp.where(visible, scores, fill)
        return summed(scores + jnp.where(x[None, :, 0] > -0.5, 0, fill) if hides_keys else scores, x)

    return apply


@piece(4)
def branches(draw):
    a, b = draw.one(), draw.one()
    join = draw.named(add=lax.add, mul=lax.mul, max=lax.max, select=lambda a, b: lax.select(a > 0, a, b))
    return lambda x: join(a(x), b(x))


@piece(4)
def layers(draw):
    odd, even, rounds = draw.one(), draw.choice(lax.tanh, lambda y: y), draw.choice(1, 2, 3)
    how, start = draw.choice("scan", "fori", "while"), draw.choice("signal", "signal", "zeros", "known")
    operand, every_round = known(draw) if start == "known" else None, draw.choice(False, True)

    def apply(x):
        def layer(i, y):
            y = odd(y) if every_round else lax.cond(i % 2 == 1, odd, even, y)
            return y / 2 if start == "signal" else x - y / 2

        first = x if start == "signal" else jnp.zeros_like(x) + (operand(len(x)) if operand else 0)
        if how == "scan":
            return lax.scan(lambda y, i: (layer(i, y), None), first, jnp.arange(rounds))[0]
        if how == "fori":
            return lax.fori_loop(0, rounds, layer, first)
        return lax.while_loop(lambda c: c[0] < rounds, lambda c: (c[0] + 1, layer(*c)), (0, first))[1]

    return apply


@piece(1)
def until_large(draw):
    grow = lambda y, x: lax.while_loop(lambda y: (y < 4).any(), lambda y: y + 1 + lax.tanh(x) ** 2, y) / 4
    loop, from_zeros = draw.named(whole=grow, each_frame=jax.vmap(grow)), draw.choice(False, True)
    return lambda x: loop(jnp.zeros_like(x) if from_zeros else lax.tanh(x), x)


@piece(3)
def conditional(draw):
    a, b, k = draw.one(), draw.choice(lax.cos, lambda y: lax.sqrt(y[:1] * y * y)), draw.threshold()
    test = draw.named(
        first=lambda x: x[0, 0] > 0,
        third=lambda x: x[2].min() > 0,
        known=lambda x: jnp.arange(3).sum() > 1,
        length=lambda x: jnp.arange(len(x))[-1] > k,
        any=lambda x: x.max() > 1,
    )
    return lambda x: lax.cond(test(x), b, a, x)


@piece(2)
def over_time(draw):
    matrix, reverse, operand = draw.array(2, 2), draw.rarely(), known(draw)
    start = draw.named(constant=lambda x: jnp.ones(2), first=lambda x: x[0], last=lambda x: x[-1])
    cell = draw.named(
        plain=lambda h, x, k: lax.tanh(h @ matrix + x),
        gated=lambda h, x, k: lax.cond(k[0] > 0.5, lambda: h / 2 + x, lambda: x),
    )
    return lambda x: lax.scan(
        lambda h, xs: (cell(h, *xs),) * 2, start(x), (x, operand(len(x))), reverse=reverse
    )[1]


@piece(3)
def own_derivative(draw):
    body, how = draw.choice(draw.one(), lax.sin), draw.choice("jvp", "vjp", "remat", "jit")
    change = draw.named(
        scaled=lambda t, x: t * x,
        clipped=lambda t, x: lax.clamp(-0.3, t, 0.3) if how == "vjp" else t,
        along_time=lambda t, x: lax.cumsum(t, 0),
        normalised=lambda t, x: t / (1 + jnp.linalg.norm(t if how == "vjp" else x)),
    )
    if how in ("remat", "jit"):
        return jax.checkpoint(body) if how == "remat" else jax.jit(body)
    function = (jax.custom_jvp if how == "jvp" else jax.custom_vjp)(lambda x: body(x))
    if how == "jvp":
        function.defjvp(lambda xs, ts: (body(xs[0]), change(ts[0], xs[0])))
    else:
        function.defvjp(lambda x: (body(x), x), lambda x, t: (change(t, x),))
    return function


NESTING = (branches, layers, conditional, own_derivative)


@piece(2, ENDINGS)
def repadded(draw):
    sizes, between = (draw.choice(-2, 0, 1, 4), draw.choice(-1, 0, 3)), draw.choice(0, 0, 1)
    return lambda x: along_time(x, *sizes, 0.4, between)


@piece(2, ENDINGS)
def resampled(draw):
    stride, up, kernel = draw.choice(1, 2, 3), draw.choice(1, 1, 2), draw.array(draw.choice(1, 3, 4), 2, 2)
    pads = draw.choice(-1, 0, 2), draw.choice(0, 1, 3)
    return draw.named(
        convolution=lambda x: _convolved(x, kernel, stride, pads, up, 1),
        slice=lambda x: lax.slice_in_dim(x, pads[1], None, stride),
        blocks=lambda x: lax.rev(x[: len(x) // stride * stride].reshape(-1, stride, 2), (1,)).reshape(-1, 2),
    )


@piece(1, ENDINGS)
def cropped(draw):
    k, multiple = draw.threshold(), draw.choice(2, 4)
    return draw.named(
        at_most=lambda x: x[:k],
        to_even=lambda x: along_time(x, 0, multiple)[: round(len(x) / multiple) * multiple],
        shorter_when_long=lambda x: x[: len(x) - (len(x) > k)],
        padded_to_at_least=lambda x: along_time(x, 0, max(k - len(x), 0)),
    )
