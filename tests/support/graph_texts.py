"""Graphs with control flow, in ONNX's text format."""

BRANCHES = """(float[3] x, bool flag) => (float[3] y) {
    doubled = Add(x, x)
    y = If(flag) <then_branch = a () => (float[3] p) { p = Relu(doubled) },
                  else_branch = b () => (float[3] q) { q = Neg(x) }> }"""

LOOP = """(float[2] x, int64 count) => (y, all) {
    step = Abs(x)
    y, all = Loop(count, , x) <body = b (int64 i, bool go, float[2] s)
        => (bool on, float[2] t, float[2] u) {
        on = Identity(go)  t = Add(s, step)  u = Identity(t) }> }"""
