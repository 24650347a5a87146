"""A catalogue of what streams, in many spellings."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from convert.streams import conv, grid, pad, weights
from jax import lax

import jpulse


class Kind(NamedTuple):
    fn: object
    pulse: int = 2
    frame: tuple = (3,)
    delay: int | None = None
    least: int | None = None
    holds: str | None = None  # An op that the stream must be built on.
    axis: int = 0
    multiple: int = 1

    def marker(self):
        shape = (*self.frame[: self.axis], self.pulse, *self.frame[self.axis :])
        return jpulse.Pulse(shape, axis=self.axis, multiple=self.multiple)


def real(x):
    return jnp.asarray(x).astype("f")


def pool(x, size, stride, padding, init=0.0, op=lax.add, **options):
    return lax.reduce_window(x, init, op, (size, 1), (stride, 1), padding, **options)


def gru(x, initial=None):
    def cell(h, x):
        gate = jax.nn.sigmoid(x + h @ weights(3, 3))
        h = gate * h + (1 - gate) * jnp.tanh(x @ weights(3, 3, seed=1))
        return h, h

    return lax.scan(cell, jnp.full(3, 0.4) if initial is None else initial, x)[1]


def framed(x, size, hop, arrays=jnp):
    return x[hop * arrays.arange((len(x) - size) // hop + 1)[:, None] + arrays.arange(size)]


def overlap_add(x, hop):
    places = hop * jnp.arange(len(x))[:, None] + jnp.arange(x.shape[1])
    return jnp.zeros(hop * (len(x) - 1) + x.shape[1]).at[places].add(x)


def normalised_overlap_add(x):
    total = np.zeros(2 * len(x) + 4, np.float32)
    np.add.at(total, 2 * np.arange(len(x))[:, None] + np.arange(6), np.hamming(6))
    return overlap_add(x, 2) / total


def istft(x):
    spectrum = jax.scipy.signal.stft(x, nperseg=8, noverlap=6)[2]
    gain = jnp.tanh(jnp.abs(spectrum)).astype(spectrum.dtype)
    return jax.scipy.signal.istft(spectrum * gain, nperseg=8, noverlap=6)[1]


def cropped_istft(x):
    return jax.scipy.signal.istft(jax.scipy.signal.stft(x, nperseg=16)[2] / 2, nperseg=16)[1][: len(x)]


def conv2d(x, strides, padding, up=(1, 1), groups=1):
    kernel = weights(3, 3, x.shape[-1] // groups, 2)
    return lax.conv_general_dilated(x, kernel, strides, padding, up, None, ("NHWC", "HWIO", "NHWC"), groups)


def codec_conv(x, stride, mode):
    extra = -len(x) % stride
    return conv(pad(x, stride, extra, mode), 2 * stride, "VALID", stride)


def to_multiple(x, multiple):
    return pad(x, 0, -len(x) % multiple) if len(x) % multiple else x


def valid_stack(x):
    h = jnp.tanh(pad(x, 7, 0) + 1)
    for dilation in (1, 2, 4):
        h = h[dilation:] + jnp.tanh(conv(h, 2, "VALID", dilation=dilation))
    return h


def moving_sum(x):
    total = jnp.cumsum(pad(x, 4, 0), 0)
    return total[4:] - total[:-4]


def choosy(x):
    assert len(x) % 4 == 0
    return conv(x, 3, "SAME")


def scores(x):
    return x @ jnp.tanh(x).T


def band(x, left, right=0, arrays=jnp):
    i, j = grid(x, arrays)
    return (i - j <= left) & (j - i <= right)


def heads(x, count=2):
    return x.reshape(*x.shape[:-1], count, -1)


def multi_head(x):
    q, k, v = (heads(x @ weights(4, 4, seed=seed)).transpose(0, 2, 1, 3) for seed in range(3))
    logits = jnp.einsum("bhqd,bhkd->bhqk", q, k) / np.sqrt(2) + np.where(
        band(x[0], 3, 1, np), 0, -1e9
    ).astype("f")
    return (jax.nn.softmax(logits) @ v).transpose(0, 2, 1, 3).reshape(x.shape)


def alibi(x):
    (i, j), q = grid(x), heads(x)
    logits = jnp.einsum("qhd,khd->hqk", q, q) - jnp.array([0.5, 0.1])[:, None, None] * real(i - j)[None]
    return jnp.einsum("hqk,khd->qhd", jax.nn.softmax(jnp.where(band(x, 4)[None], logits, -jnp.inf)), q)


def chunked(x, block, left, shift=0):
    i, j = ((index + shift) // block for index in grid(x))
    return jax.nn.softmax(scores(x), where=(i >= j) & (i - j <= left)) @ x


def cross(x):
    memory = x[::2]
    i, j = jnp.arange(len(x))[:, None] // 2, jnp.arange(len(memory))[None]
    return jax.nn.softmax(jnp.where((j <= i) & (i - j < 3), x @ memory.T, -jnp.inf)) @ memory


def layers(x):
    def layer(h, kernel):
        return h + jnp.tanh(conv(h @ kernel, 3, "SAME")), h.sum(1)

    h, sums = lax.scan(layer, x, weights(2, 3, 3))
    return h + sums.T[:, :1]


def with_tables(x):
    rows = len(jpulse.relative_positions(1, 1, 2))
    tables = {"bias": weights(2, rows), "position_keys": weights(rows, 2, 2), "position_queries": heads(-x)}
    late = heads(conv(x, 3, "SAME"))
    return jpulse.attention(heads(x), late[:, :1], late[:, 1:], left=1, right=1, block=2, **tables)


KINDS = {
    # Convolutions and pools
    "causal conv": Kind(lambda x: conv(x, 3, (2, 0)), delay=0, least=1),
    "dilated conv": Kind(lambda x: conv(x, 3, (40, 0), dilation=20), 1, delay=0),
    "same convs": Kind(lambda x: x + conv(conv(x, 3, "SAME"), 5, "SAME", groups=3), delay=3),
    "valid conv": Kind(lambda x: conv(x, 6, "VALID", 3), 3, delay=1, least=1),
    "grouped conv": Kind(lambda x: conv(x, 3, (1, 2), groups=2, out=6), frame=(4,)),
    "narrowing conv": Kind(lambda x: conv(x, 3, (2, 0), out=1), 16),
    "long conv": Kind(lambda x: conv(x, 40, (39, 0)), delay=0),
    "overpadded conv": Kind(lambda x: conv(conv(x, 2, (5, 4)), 6, "VALID"), delay=1),
    "strided same conv": Kind(lambda x: conv(x, 3, "SAME", 2), 4, multiple=2),
    "transposed conv": Kind(lambda x: conv(x, 4, (2, 2), up=2), 1, delay=1),
    "trimmed transposed conv": Kind(lambda x: conv(x, 7, (6, 6), up=3, groups=3)[:-4], delay=0),
    "gappy transposed conv": Kind(lambda x: conv(x, 2, (1, 3), up=4), 1),
    "rational resampling": Kind(lambda x: conv(x, 9, (4, 4), 2, up=3), 4),
    "2-D conv": Kind(lambda x: conv2d(x, (2, 2), ((2, 1), (1, 1)), groups=2), 2, (2, 5, 2), axis=1),
    "2-D transposed conv": Kind(lambda x: conv2d(x, (1, 1), ((2, 0), (1, 2)), (2, 2)), 1, (1, 3, 2), axis=2),
    "time as batch": Kind(lambda x: conv2d(x, (1, 1), "SAME"), 2, (4, 4, 2), delay=0),
    "channels first": Kind(lambda x: lax.conv(x, weights(4, 3, 3), (1,), "SAME"), 2, (2, 3), axis=2, delay=1),
    "convolve": Kind(lambda x: jnp.convolve(x, weights(5), "same"), 1, (), least=5),
    "reverb": Kind(lambda x: jnp.convolve(x, weights(4500))[: len(x)], 64, (), delay=0),
    "2-D depthwise conv": Kind(lambda x: conv2d(x, (1, 2), "SAME", groups=2), 2, (1, 5, 2), axis=1),
    "full correlate": Kind(lambda x: jnp.correlate(x, weights(4), "full"), 3, ()),
    "max pool": Kind(lambda x: pool(-jnp.abs(x), 3, 2, ((1, 1), (0, 0)), -jnp.inf, lax.max)),
    "average pool": Kind(lambda x: pool(x, 4, 1, "SAME") / pool(jnp.ones_like(x), 4, 1, "SAME"), delay=2),
    "product pool": Kind(lambda x: pool(x, 2, 1, "SAME", 1.0, lax.mul, window_dilation=(5, 1))),
    # Ends
    "constant pad": Kind(lambda x: pad(x, 2, 3, constant_values=7.0), delay=0),
    "edge pad": Kind(lambda x: conv(pad(x, 5, 2, "edge"), 6, "VALID"), 1, delay=0, least=1),
    "reflect pad": Kind(lambda x: conv(pad(x, 3, 3, "reflect"), 7, "VALID"), 1, delay=3, least=4),
    "symmetric pad": Kind(lambda x: pad(x, 2, 4, "symmetric"), 3, least=4),
    "odd reflect pad": Kind(lambda x: pad(x, 2, 2, "reflect", reflect_type="odd"), 1, least=3),
    "reflect pad of two axes": Kind(lambda x: jnp.pad(conv(x, 3, "SAME"), 2, "reflect")),
    "reflect pad, then two convs": Kind(
        lambda x: conv(jnp.tanh(conv(pad(x, 3, 3, "reflect"), 3, "VALID")), 5, "VALID"), 1, delay=3
    ),
    "one pad for a stack": Kind(valid_stack, 1, delay=0),
    "pad to a multiple": Kind(lambda x: conv(pad(x, 0, -len(x) % 8), 3, "SAME"), 1),
    "pad only if needed": Kind(lambda x: (pad(x, 0, 1) if len(x) % 2 else x).reshape(-1, 6)),
    "edge pad only if needed": Kind(lambda x: conv(pad(x, 0, 1, "edge") if len(x) % 2 else x, 3, "SAME"), 1),
    "two pads, each only if needed": Kind(lambda x: to_multiple(to_multiple(x, 3), 2), 5),
    "pad off the pulse": Kind(lambda x: pad(to_multiple(x, 4), 2, 3, "symmetric"), 3),
    "codec convs": Kind(lambda x: codec_conv(codec_conv(x, 3, "constant"), 2, "edge"), 6, delay=0, least=1),
    "reflecting codec conv": Kind(lambda x: codec_conv(x, 4, "reflect"), 4),
    "prefix and suffix": Kind(lambda x: jnp.concatenate([weights(3, 3), weights(1, 3), x, weights(2, 3)])),
    "suffix from the start": Kind(lambda x: pad(x, 0, 2, "wrap"), 1),
    "shift": Kind(lambda x: x - pad(x, 1, 0)[:-1], 1, delay=0),
    "shift by concatenation": Kind(lambda x: x - jnp.concatenate([x[:1], x[:-1]]), 1, delay=0),
    "long shift": Kind(lambda x: x + pad(x, 300, 0)[: len(x)], delay=0, least=1),
    "diff": Kind(lambda x: jnp.diff(x, 2, axis=0), delay=2),
    "without the last": Kind(lambda x: x[:-1], 1, delay=1),
    "crop then pad": Kind(lambda x: pad(x[:-2], 0, 3, constant_values=1.0)),
    "strided slice": Kind(lambda x: x[2:-1:3, ::2], 3),
    "dynamic slice": Kind(lambda x: lax.dynamic_slice(x, (2, 1), (len(x) - 3, 2))),
    "split": Kind(lambda x: jnp.split(x, [2])[1] + jnp.split(x, 3, 1)[0][:-2]),
    "less the first frames": Kind(lambda x: x / (3 + jnp.square(x[:3]).mean(0)[None]), 1, delay=2, least=3),
    "set the first": Kind(lambda x: x.at[0].set(2.0), delay=0),
    "fade by update": Kind(
        lambda x: x.at[:6, 0].multiply(jnp.linspace(0, 1, 6)).at[3:5].set(1.0), delay=0, least=6
    ),
    "roll and overwrite": Kind(lambda x: jnp.roll(x, 1, 0).at[0].set(0) + x, delay=0),
    "roll and mask": Kind(
        lambda x: jnp.where((jnp.arange(len(x)) > 1)[:, None], jnp.roll(x, 2, 0), 0), delay=0
    ),
    "set the last": Kind(lambda x: x.at[-1, 1].set(2.0)),
    "add to the rest": Kind(lambda x: x.at[1:].add(-0.9 * x[:-1]), 1, delay=0),
    "update a stretch": Kind(lambda x: lax.dynamic_update_slice(jnp.zeros((len(x) + 5, 3)), x, (2, 0))),
    # Rates
    "repeat": Kind(lambda x: jnp.repeat(conv(x, 3, "SAME"), 3, 0), delay=3),
    "trimmed to a ratio": Kind(lambda x: jnp.repeat(x[::5], 3, 0)[: -(-3 * len(x) // 5)], 5, delay=0),
    "repeat by index": Kind(lambda x: x[np.arange(2 * len(x)) // 2], delay=0),
    "zero stuffing": Kind(lambda x: lax.pad(x, 0.0, ((0, 2, 2), (0, 0, 0))), delay=0),
    "interleave": Kind(lambda x: jnp.zeros((2 * len(x), 3)).at[::2].set(x).at[1::2].set(-x), delay=0),
    "interleave by stacking": Kind(lambda x: jnp.stack([x, -x], 1).reshape(-1, 3), delay=0),
    "blocks and back": Kind(
        lambda x: jax.nn.softmax(conv(x, 3, "SAME").reshape(-1, 4, 3), 1).reshape(-1, 3), 4
    ),
    "whole blocks only": Kind(lambda x: x[: len(x) // 4 * 4].reshape(-1, 12), 4),
    "down and up": Kind(lambda x: x + jnp.repeat(x[::4], 4, 0)[: len(x)], 4, delay=0),
    "down and up, uncropped": Kind(lambda x: x + jnp.repeat(x[::2], 2, 0)),
    "insists on a multiple": Kind(choosy, 2),
    "batch merged with time": Kind(
        lambda x: jnp.where(x.reshape(-1, 3) > 0, x.reshape(-1, 3) @ weights(3, 3), 0).reshape(x.shape),
        2,
        (2, 3),
        axis=1,
    ),
    # Indices and spectra
    "frames": Kind(lambda x: framed(x, 7, 3, np), 3),
    "frames by vmap": Kind(
        lambda x: jax.vmap(lambda i: lax.dynamic_slice(x, (2 * i,), (6,)))(jnp.arange(len(x) // 2 - 2)), 2, ()
    ),
    "clipped window": Kind(
        lambda x: x[jnp.clip(jnp.arange(len(x))[:, None] + jnp.arange(-2, 2), 0, len(x) - 1)], delay=1
    ),
    "reflecting indices": Kind(lambda x: x[np.pad(np.arange(len(x)), 2, "reflect")], least=3),
    "filling take": Kind(lambda x: jnp.take(x, jnp.arange(len(x)) + 2, 0, fill_value=5.0)),
    "own row": Kind(lambda x: x[jnp.arange(len(x)), jnp.argmin(x, 1)], delay=0),
    "along an axis": Kind(lambda x: jnp.take_along_axis(x, jnp.argsort(x, 1), 1)[1:, np.array([2, 0])]),
    "one hot by scatter": Kind(
        lambda x: jnp.zeros_like(x).at[jnp.arange(len(x)), x.argmax(1)].set(1.0), delay=0
    ),
    "embedding": Kind(lambda x: jpulse.gather(weights(3, 8), x.argmax(1)), delay=0),
    "framing by jpulse.gather": Kind(
        lambda x: jpulse.gather(pad(x, 0, 1), np.arange(len(x))[:, None] + np.arange(2))
    ),
    "stft": Kind(
        lambda x: jnp.fft.rfft(framed(jnp.pad(x, 4, "reflect"), 8, 2) * np.hanning(8).astype("f")), 2, ()
    ),
    "scipy stft": Kind(lambda x: jax.scipy.signal.stft(x, nperseg=8, noverlap=4)[2], 4, (2,), axis=1),
    "scipy istft": Kind(istft, 2, ()),
    "cropped scipy istft": Kind(cropped_istft, 8, ()),
    "centred stft and back": Kind(
        lambda x: normalised_overlap_add(framed(pad(x, 3, 3, "reflect"), 6, 2))[3:-3], 4, (), 5
    ),
    "overlap-add": Kind(lambda x: overlap_add(x, 2), 1, (5,), delay=0),
    "normalised overlap-add": Kind(normalised_overlap_add, 1, (6,)),
    # Recurrences and control flow
    "gru after a delay": Kind(lambda x: gru(conv(x, 7, "SAME")), delay=3),
    "gru from the first frame": Kind(lambda x: gru(x, x[0]), 5, delay=0),
    "gru over padding": Kind(lambda x: gru(pad(x, 3, 0, "edge"))[3:], delay=0),
    "oscillator": Kind(lambda x: x * lax.scan(lambda c, _: (jnp.cos(c), c), 0.0, length=len(x))[1][:, None]),
    "scan across features": Kind(lambda x: lax.scan(lambda c, r: (c * r + 1, c), x[:, 0], x.T)[1], delay=0),
    "scan over layers": Kind(layers, delay=2),
    "loop over layers": Kind(lambda x: lax.fori_loop(0, 3, lambda i, h: i + conv(h, 2, (1, 0)), x), delay=0),
    "map over frames": Kind(lambda x: lax.map(jnp.sort, x), delay=0),
    "loop in each frame": Kind(
        jax.vmap(lambda v: lax.while_loop(lambda u: u @ u < 9, lambda u: 2 * u + 1, v))
    ),
    "cond on the first frame": Kind(
        lambda x: lax.cond(x[0, 0] > 0, lambda h: conv(h, 3, "SAME"), jnp.sin, x)
    ),
    "running mean": Kind(lambda x: jnp.cumsum(x, 0) / np.arange(1, len(x) + 1, dtype="f")[:, None], delay=0),
    "moving sum": Kind(moving_sum, 1, delay=0),
    "cumulative ops": Kind(
        lambda x: lax.cummax(x[1:], 0) + lax.cumlogsumexp(x[1:], 0) + jnp.cumprod(jnp.cos(x[1:]), 0)
    ),
    "linear recurrence": Kind(
        lambda x: jpulse.linear_recurrence(jax.nn.sigmoid(x[1:]), x[:-1], initial=2.0), 3
    ),
    "complex recurrence": Kind(jax.vmap(lambda x: jpulse.linear_recurrence(0.5 + 0.5j, x)), 3, (2,), axis=1),
    "waveshaper": Kind(lambda x: jnp.interp(x, jnp.linspace(-1, 1, 5), weights(5)) + jnp.sinc(x) + jnp.i0(x)),
    "remat": Kind(jax.checkpoint(lambda x: conv(jax.nn.gelu(x), 3, "SAME"))),
    "solve": Kind(lambda x: jnp.linalg.solve(x @ x.mT + jnp.eye(2)[None], x), 2, (2, 3)),
    "matrices": Kind(lambda x: jnp.linalg.cholesky(x @ x.mT + jnp.eye(2)[None]), 2, (2, 3)),
    # Positions
    "sinusoids": Kind(
        lambda x: conv(x, 3, "SAME") + jnp.sin(real(jnp.arange(len(x)))[:, None] * weights(1, 3))
    ),
    "numpy seconds": Kind(lambda x: x * jnp.cos((np.arange(len(x)) / 50).astype("f"))[:, None]),
    "periodic": Kind(
        lambda x: (
            x * real(jnp.arange(len(x)) % 3)[:, None] * real(np.resize([1, -1, 2, 5, 0], len(x)))[:, None]
        )
    ),
    "fade in": Kind(lambda x: x * jnp.minimum(jnp.arange(len(x)) / 9000, 1)[:, None]),
    "masked ends": Kind(lambda x: jnp.where((jnp.arange(len(x)) < len(x) - 2)[:, None], x, 0)),
    "position table": Kind(lambda x: x + jnp.asarray(weights(9, 3))[jnp.arange(len(x))]),
    "rotary": Kind(lambda x: jpulse.rotary(heads(conv(x, 3, "SAME"))), 3, (4,)),
    # Attention and other windowed products
    "attention": Kind(
        lambda x: jpulse.attention(heads(x), heads(-x), heads(x), left=3), 5, (4,), 0, holds="attention"
    ),
    "attention with tables": Kind(with_tables, 2, (4,), holds="attention"),
    "mapped attention": Kind(
        jax.vmap(lambda x: jpulse.attention(*[heads(x)] * 3, left=0, right=2)), 1, (2, 4), 2, axis=1
    ),
    "band mask": Kind(
        lambda x: jax.nn.softmax(jnp.where(band(x, 5, 2), scores(x), -jnp.inf)) @ x,
        1,
        delay=2,
        holds="attention",
    ),
    "wide numpy band": Kind(
        lambda x: jax.nn.softmax(jnp.where(band(x, 300, 0, np), scores(x), -1e30)) @ x, holds="attention"
    ),
    "chunk mask": Kind(lambda x: chunked(x, 4, 2), 4, delay=0, holds="attention"),
    "shifted chunk mask": Kind(lambda x: chunked(x, 4, 1, 1), 4, holds="windowed product"),
    "additive mask": Kind(multi_head, 2, (2, 4), 1, axis=1, holds="attention"),
    "alibi": Kind(alibi, 2, (4,), holds="attention"),
    "grouped jax.nn attention": Kind(
        lambda x: jax.nn.dot_product_attention(
            heads(x, 4), heads(x, 4)[:, :2], heads(x, 4)[:, 2:], is_causal=True, local_window_size=6
        ),
        3,
        (8,),
        0,
        holds="attention",
    ),
    "capped scores": Kind(
        lambda x: jax.nn.softmax(jnp.where(band(x, 3), jnp.tanh(scores(x)), -jnp.inf)) @ x,
        holds="windowed product",
    ),
    "attention without softmax": Kind(
        lambda x: (jax.nn.relu(scores(x)) * real(band(x, 2, 1))) @ x, 3, delay=1, holds="windowed product"
    ),
    "cross attention": Kind(cross, 2, holds="windowed product"),
    "banded matrix": Kind(
        lambda x: (band(x, 2, 2, np) * 0.2).astype("f") @ x, delay=2, holds="windowed product"
    ),
    "distances": Kind(lambda x: jnp.where(band(x, 2, 1), jnp.square(x[:, None] - x[None]).sum(2), 0).sum(0)),
}
