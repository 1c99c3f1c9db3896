"""Functions for `triton.jit`, which a test applies once it has chosen Triton's mode."""

import triton.language as tl


def square_elements(source, target, count, block_size: tl.constexpr):
    offsets = tl.program_id(0) * block_size + tl.arange(0, block_size)
    values = tl.load(source + offsets, mask=offsets < count)
    tl.store(target + offsets, values * values, mask=offsets < count)


def multiply_by_transpose(source, target, size: tl.constexpr):
    """Each program multiplies one square block by its own transpose."""
    indices = tl.arange(0, size)
    offsets = tl.program_id(0) * size * size + indices[:, None] * size + indices[None, :]
    block = tl.load(source + offsets)
    tl.store(target + offsets, tl.dot(block, tl.trans(block)))
