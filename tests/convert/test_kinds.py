import pytest
from convert.kinds import KINDS
from convert.streams import assert_exact


@pytest.mark.parametrize("name", KINDS)
def test_stream_equals_the_whole_signal(name):
    kind = KINDS[name]
    stream = assert_exact(kind.fn, kind.marker())
    assert kind.delay in (None, stream.outputs.delay)
    assert kind.least in (None, stream.min_length)
    assert kind.holds is None or kind.holds in [row.op for row in stream.describe().rows]
