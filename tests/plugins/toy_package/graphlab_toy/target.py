"""A target for `gl.check`."""

import graphlab as gl

TOY_CHIP = gl.Target("toy-chip", ops={"MatMul", "Relu"})
