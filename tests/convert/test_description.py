import matplotlib
import numpy as np
from convert.kinds import gru
from convert.streams import conv, pad

import jpulse
from jpulse import Pulse


def model(x):
    x = conv(conv(x, 5, "SAME"), 4, (2, 0), 2)
    return jpulse.attention(*[x[:, None]] * 3, left=3, right=1)


def test_rows_and_totals():
    stream = jpulse.pulsify(model, Pulse((2, 3)))
    description = stream.describe()
    assert [(row.op, row.rate, row.delay) for row in description.rows] == [
        ("convolution", 1, 2),
        ("convolution", 0.5, 1),
        ("attention", 0.5, 2),
    ]
    assert description.rows[0].bytes == 4 * 3 * 4 and description.rows[0].source.startswith("streams.py:")
    assert description.rows[2].source == f"test_description.py:{model.__code__.co_firstlineno + 2}"
    assert description.rows[2].implementation.startswith("xla (")
    assert description.latency == 4
    assert description.bytes_per_lane == 16 + sum(row.bytes for row in description.rows)
    assert "latency: 4 frames" in str(description) and "bytes a lane" in repr(stream)
    assert repr(stream.init()) == f"StreamState(4 arrays, {description.bytes_per_lane} bytes in all)"


def test_the_receptive_field_covers_what_an_output_depends_on():
    x = np.random.default_rng(0).normal(size=(64, 3)).astype("f")
    changed = [(model(x + (np.arange(64) == t)[:, None])[16] != model(x)[16]).any() for t in range(16, 48)]
    assert jpulse.pulsify(model, Pulse((2, 3))).describe().receptive_field == np.sum(changed)
    assert jpulse.pulsify(gru, Pulse((2, 3))).describe().receptive_field is None


def test_names_stay_text_in_the_table_and_the_plot():
    def fn(x):
        return pad(x, 0, 3)[3:] + x

    fn.__name__ = "<b>$\\oops$"
    description = jpulse.pulsify(fn, Pulse((2, 3))).describe()
    assert "&lt;b&gt;" in description._repr_html_() and "<b>" not in description._repr_html_()
    matplotlib.use("Agg")
    axes = description.plot()
    axes.figure.canvas.draw()
    assert [bar.get_width() for bar in axes.patches] == [3, 2]


def test_the_receptive_field_takes_in_whole_blocks_and_stays_finite_with_a_reflect_pad():
    blocks = jpulse.pulsify(lambda x: x.reshape(-1, 4).sum(1).repeat(4), Pulse((8,)))
    assert blocks.describe().receptive_field == 4
    reflected = jpulse.pulsify(lambda x: conv(pad(x, 1, 1, "reflect"), 3, "VALID"), Pulse((2, 3)))
    assert reflected.describe().receptive_field == 3
