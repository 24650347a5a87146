"""The thresholds that choose between two ways to do the same, with the benchmark that shows each.

They were measured on an H100 and on an x86 CPU. A kernel's own tile sizes stand beside the kernel.
"""

import jax

MULTIPROCESSORS = 132

# Where each kernel and its twin cross (benchmarks/kernels.py and attention.py).
ATTENTION_MANY_BLOCKS, ATTENTION_TINY_WINDOW_BYTES = 8192, 2048
# A block takes its panels one after another, and the twin has several launches to pay for.
ATTENTION_PANEL_MICROSECONDS, ATTENTION_TWIN_MICROSECONDS, ATTENTION_TWIN_BYTES_IN_A_MICROSECOND = (
    2.1,
    22,
    0.9e6,
)
GEMM_LONGEST_LONE_WINDOW, GEMM_LEAST_SIDE, GEMM_LONGEST_NARROW_SUM = 512, 48, 127
# Past this, XLA on a GPU may store every term of a one-row product, a copy of the ring. Two rows avoid it.
GEMM_LONGEST_FUSED_SUM = 256
GEMM_CACHE_BYTES = (
    2**19
)  # XLA copies the seated rings before it multiplies. On a CPU this much stays in cache.
DELAY_LEAST_BYTES, DELAY_LEAST_NARROW_CHUNK_BYTES, DELAY_WIDE_ALIGNMENT_BYTES = 2**25, 512, 2048
GATHER_LEAST_ROW, GATHER_LEAST_BYTES = 128, 2**20
FUSED_LONG_FRAMES, FUSED_LONG_VALUES, FUSED_FEW_SEATS, FUSED_LEAST_ELEMENTWISE_BYTES = 4, 6000, 32, 2048
CONVOLUTION_MOST_LONE_WEIGHTS = 2**17  # That a block reads, when some multiprocessors have no block.
CHAIN_MOST_ROWS = 2  # The frames of all seats (benchmarks/nemotron.py).

# Single steps (benchmarks/convolutions.py and interfaces.py).
MOST_TAPS = 32  # A convolution with more is left to XLA's own.
UNROLLED_FRAMES, UNROLLED_OPERATIONS = 16, 512  # Of a scan over time on a GPU. More would slow compilation.
MOST_FUSED_SHIFTS = 8
MOST_PACKED_BYTES = 4096  # Packing state costs a further pass over it, which past this outweighs a leaf.
MOST_PACKED_VALUES = 2**16  # Of a weight that is no matrix.
MOST_PACKED_MATRIX_BYTES = 2**21  # XLA copies a part of a buffer for cuBLAS, so a larger one lies alone.
MOST_WEIGHT_BYTES = 2**34  # That `prepare` copies. Past this, memory matters more than the cost of a call.

# Wide steps and `run` (benchmarks/wide.py).
LEAST_FRAMES_FOR_XLA_CONVOLUTION = 128
ATTENTION_TILE = 64  # Queries that share one run of keys. More score more masked pairs; fewer copy more keys.
# A CPU is fastest while a block's arrays stay in cache, and a GPU once launches are long.
RUN_BLOCK_BYTES = {"cpu": 2**19, "gpu": 2**26}
RUN_LEAST_PULSES = {"cpu": 256, "gpu": 2048}


def pulses_in_block(bytes_per_pulse: int) -> int:
    """How wide `run` makes its steps on the default device, given a step's largest array."""
    device = "cpu" if jax.default_backend() == "cpu" else "gpu"
    least = min(RUN_LEAST_PULSES[device], 64 * RUN_BLOCK_BYTES[device] // bytes_per_pulse)
    return max(RUN_BLOCK_BYTES[device] // bytes_per_pulse, least, 1)
