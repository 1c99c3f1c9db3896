"""Each op against real Paddle, over varied attributes."""

import itertools
import re

import numpy as np
import pytest

import graphlab as gl
from graphlab.formats.paddle import builtin_ops, registry  # noqa: F401
from tests.support.builders import make_random_array
from tests.support.paddle_programs import evaluate_eagerly, needs_paddle, save_expressions
from tests.support.paths import REPOSITORY_ROOT

pytestmark = needs_paddle


def expand_template(template, **choices):
    """Return `template` formatted with every combination of `choices`."""
    expressions = []
    for combination in itertools.product(*choices.values()):
        fields = dict(zip(choices, combination, strict=True))
        expressions.append(template.format(**fields))
    return expressions


PADS = ["'SAME'", "'VALID'", 1, [0, 1], [0, 1, 1, 0]]
LAYOUTS = ["x, data_format='NCHW'", "last, data_format='NHWC'"]
UNARY = """abs ceil cos erf exp floor reciprocal sign sin square tanh isnan isinf round tril triu
    numel shape"""
ACTIVATIONS = """relu relu6 silu swish hardswish softsign sigmoid hardsigmoid gelu leaky_relu elu
    softplus mish softmax"""
BINARY = """add subtract multiply divide maximum minimum remainder floor_divide equal not_equal
    less_than less_equal greater_than greater_equal"""

CASES = {
    "conv": [
        *expand_template(
            "F.conv2d(x, k(6, 4, 2, 3), stride={s}, padding={p}, dilation={d})",
            s=[1, (2, 3)],
            p=PADS,
            d=[1, 2],
        ),
        "F.conv2d(last, k(6, 2, 3, 3), k(6), 2, 'SAME', groups=2, data_format='NHWC')",
        "F.conv2d(x, k(4, 1, 3, 3), padding=1, groups=4)",
    ],
    "transposed conv": [
        *expand_template(
            "F.conv2d_transpose(x, k(4, 3, 3, 2), stride={s}, padding={p}, dilation={d})",
            s=[1, 2],
            p=PADS,
            d=[1, 2],
        ),
        *expand_template(
            "F.conv2d_transpose(x, k(4, 1, 3, 3), stride=2, padding={p}, "
            "output_padding=1, groups=4)",
            p=[0, 1],
        ),
        "F.conv2d_transpose(x, k(4, 2, 3, 3), stride=2, padding=1, "
        "output_size=[2 * n[2], 2 * n[3] - 1])",
        "F.conv2d_transpose(last, k(4, 2, 2, 2), stride=2, groups=2, data_format='NHWC')",
    ],
    "max pool": [
        *expand_template(
            "F.max_pool2d(x - 9, {k}, {s}, {p}, ceil_mode={c})",
            k=[2, 3],
            s=[1, 2],
            p=PADS,
            c=[False],
        ),
        *expand_template(
            "F.max_pool2d(x - 9, {k}, {s}, {p}, ceil_mode=True)",
            k=[2, 3],
            s=[2, 3],
            p=PADS[2:] + [0, "'SAME'"],
        ),
        "F.max_pool2d(last, 2, data_format='NHWC')",
        "C.pool2d(x, [2, 3], [1, 1], [0, 0], False, True, 'NCHW', 'max', True, False, 'EXPLICIT')",
    ],
    "average pool": [
        *expand_template(
            "F.avg_pool2d(x, 3, 2, {p}, {c}, exclusive={e})",
            p=[0, "'SAME'", *PADS[2:]],
            c=[False, True],
            e=[False, True],
        ),
        "F.adaptive_avg_pool2d(x, 1)",
    ],
    "adaptive pool": [
        "F.adaptive_avg_pool2d(x, [2, 3])",
        "F.adaptive_max_pool2d(x, [2, 3])",
    ],
    "interpolation": [
        *expand_template(
            "F.interpolate(x, {size}, mode={mode})",
            size=["size=[5, 13]", "scale_factor=2", "scale_factor=[1.5, 0.7]", "size=[n[3], 2]"],
            mode=[
                "'nearest'",
                "'bicubic'",
                "'bicubic', align_corners=True",
                "'bilinear'",
                "'bilinear', align_mode=1",
                "'bilinear', align_corners=True",
            ],
        ),
        "F.interpolate(x, size=[1, 3], mode='bilinear')",
        "C.nearest_interp(x, None, None, None, 'NCHW', -1, 5, 13, [], 'nearest', True, 1)",
        "F.interpolate(last, size=n[2:].astype('int32') * 2, data_format='NHWC')",
    ],
    "normalization": [
        *expand_template(
            "F.batch_norm({x}, running_mean=k(4), running_var=k(4, seed=2).abs(), "
            "weight=k(4, seed=3), bias=k(4, seed=4), epsilon=0.1)",
            x=LAYOUTS,
        ),
        "F.layer_norm(last, 4, k(4), k(4, seed=2), 0.0005)",
        "F.layer_norm(x[:, :, :2, :3].reshape([0, 4, 2, 3]), [2, 3], k(6), k(6, seed=2))",
        "F.instance_norm(x, weight=k(4), bias=k(4, seed=2))",
        *expand_template(
            "F.group_norm({x}, num_groups=2, weight=k(4), bias=k(4, seed=2))", x=LAYOUTS
        ),
    ],
    "unary": [
        *expand_template("paddle.{f}(x * 3)", f=UNARY.split()),
        *expand_template("paddle.{f}(x.abs())", f=["log", "sqrt", "rsqrt"]),
        *expand_template("F.{f}(x * 5)", f=ACTIVATIONS.split()),
        "F.hardsigmoid(x, 0.2, 0.4)",
        "F.gelu(x, True)",
        "F.log_softmax(x, 1)",
        "F.softplus(x, 2, 1)",
        "x.pow(2)",
        "F.prelu(x, k(1))",
        "F.prelu(last, k(4), 'NHWC')",
        "paddle.clip(x, -0.5)",
        "x.astype('int32')",
        *expand_template(
            "paddle.scale({x}, {s}, 1.5, {after})",
            x=["x", "(x * 9).astype('int64')"],
            s=[2.5],
            after=[True, False],
        ),
        "paddle.scale(x, x.mean().reshape([1]))",
        *expand_template(
            "C.dropout(x, None, 0.25, True, {m}, 0, False)",
            m=["'upscale_in_train'", "'downgrade_in_infer'"],
        ),
    ],
    "binary": [
        *expand_template("paddle.{f}(x * 5, k(4, 1, 1))", f=BINARY.split()),
        *expand_template(
            "paddle.{f}((x * 9).astype('int32'), ints(-2))", f=["floor_divide", "remainder"]
        ),
        *expand_template(
            "paddle.{family}_{f}(x > 0, x < 1)", family=["logical", "bitwise"], f=["and", "or"]
        ),
        "paddle.logical_not(x > 0)",
        "paddle.bitwise_not(x > 0)",
        "x.abs() ** x",
        "paddle.where(x > 0, x, x * x)",
        *expand_template("paddle.matmul(x, x, {t}, not {t})", t=[False, True]),
        "paddle.matmul(last, k(4))",
        "paddle.bmm(last[0], k(1, 4, 2).tile([n[2], 1, 1]))",
    ],
    "data movement": [
        "x.reshape([0, -1, n[3]])",
        "x.flatten(1, 2)",
        "x[:, :1].squeeze([1])",
        "x.unsqueeze([0, 2, -1])",
        "paddle.concat([x, x * 2], -1)",
        "paddle.stack([x, x * 2], 1)",
        "paddle.split(x, 2, 1)",
        "paddle.unbind(x, 1)",
        "paddle.split(x, [1, -1], 2)",
        "x[-1, 1:, :-2]",
        "x[:, :, 1 : n[2] - 1]",
        "x[:, ::-1, ::2, 4:1:-2]",
        "x[:, :1].expand([-1, 3, -1, -1])",
        "x.tile([2, 1])",
        "x.flip([1])",
        "paddle.roll(x, 1, 2)",
        "paddle.gather(x, ints(2, 0), 1)",
        "paddle.index_select(x, ints(1, 1), 2)",
        "paddle.assign(x)",
        "F.embedding(x.argmax(1), k(4, 3), padding_idx=1)",
        "F.pad(x, [0, 0, 1, 0, 0, 2, 3, 0], value=2.0)",
        *expand_template(
            "F.pad({x}, pad=[1, 2, 0, 1], mode={m})",
            x=LAYOUTS,
            m=["'constant'", "'reflect'", "'replicate'"],
        ),
        *expand_template("F.{f}_shuffle({x}, {n}=2)", f=["pixel"], x=LAYOUTS, n=["upscale_factor"]),
        *expand_template("F.channel_shuffle({x}, groups=2)", x=LAYOUTS),
        "paddle.arange(n[2])",
        "paddle.ones_like(x)",
        "paddle.zeros([n[2], 2])",
        "x.maximum(paddle.full([1], -float('inf')))",
        "C.shape(x)",
    ],
    "reductions": [
        *expand_template(
            "x.{f}({axes})",
            f=["sum", "mean", "max", "min", "prod"],
            axes=["", "1", "[-1, 1], keepdim=True"],
        ),
        *expand_template("x.{f}({axes})", f=["argmax", "argmin", "cumsum"], axes=["", "2"]),
        "(x > 0).any(1)",
        "(x > 0).all()",
        "(x > 0).sum(1)",
        "paddle.topk(x, 2, 1, largest=False)",
    ],
}
INPUTS = [make_random_array(2, 4, 7, 9), make_random_array(1, 4, 8, 6, seed=1)]


def is_array_close(actual, expected):
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    peak = np.abs(np.nan_to_num(expected.astype(float), neginf=0)).max()
    return np.allclose(actual, expected, rtol=0, atol=1e-5 * peak, equal_nan=True)


def find_mismatches(model, group):
    """Return the expressions of `group` for which `model` differs from eager Paddle."""
    mismatches = []
    for x in INPUTS:
        expected_results = evaluate_eagerly(CASES[group], x)
        outputs = gl.run(model, x).values()
        for (expression, expected), actual in zip(expected_results, outputs, strict=True):
            if not is_array_close(actual, expected):
                mismatches.append((expression, actual.shape, expected.shape))
    return mismatches


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    return {
        group: save_expressions(expressions, tmp_path_factory.mktemp("paddle"))
        for group, expressions in CASES.items()
    }


@pytest.mark.parametrize("group", CASES)
def test_ops_match_paddle(programs, group):
    assert find_mismatches(gl.load(programs[group]), group) == []


@pytest.mark.parametrize("group", CASES)
@pytest.mark.extended
def test_converted_ops_match_paddle_at_other_input_shapes(programs, group):
    # ONNX has no adaptive pooling over dynamic dimensions.
    target = "torch" if group == "adaptive pool" else "onnx"
    history = gl.convert(programs[group], target, inputs=INPUTS[0], verify=False)
    assert find_mismatches(history.model, group) == []


def test_the_docs_list_every_op():
    page = (REPOSITORY_ROOT / "docs/paddle.md").read_text()
    ops_section = page.partition("## Ops")[2].partition("##")[0]
    documented_ops = set(re.findall(r"\w+", ops_section))
    assert registry.BUILTIN_OPS.keys() - documented_ops == set()
