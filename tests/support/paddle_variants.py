"""Variants of each Paddle op, as expressions that `paddle_worker` evaluates.

An expression reads `x`, which is [batch, 4, height, width], its shape `n`, and `last`, which is `x`
with the channels last. `k(*shape)` is a random constant. A seed chooses a or b for each `«a|b»`.
"""

import random
import re

_CHOICE = re.compile("«([^«»]*)»")

_BOOL = "«True|False»"
_AXIS = "«0|1|2|3|-1|-2|-3»"
_AXES = "«None|1|-1|[0, 2]|[-1, 1]|[0, 1, 2, 3]|[]»"
_INT = "(x * 9).astype('«int32|int64»')"
_LARGE = "((x * 9).astype('int64') + ints(«2**24|2**40|-2**55» + 1, dtype='int64'))"
_DATA = f"«x|x|{_INT}|{_LARGE}»"
_IMAGE = "«x, data_format='NCHW'|last, data_format='NHWC'»"
_VOLUME = "x.unsqueeze(2).tile([1, 1, 3, 1, 1]).cumsum(2)"
_PADDING = "«0|1|'SAME'|'VALID'|[0, 1]|[0, 1, 1, 0]|[1, 0, 1, 1]»"
_STRIDE = "«1|2|3|[2, 1]|[3, 2]»"
_KERNEL = "«2|3|[3, 2]|[2, 4]»"
_BOUND = "«||0|1|2|-1|-2|-20|20»"
_SLICE = f"«:|0|-1|{_BOUND}:{_BOUND}|{_BOUND}:{_BOUND}:«2|3|-1|-2»»"
_INDICES = "ints(«0|2, 0|-1, 1, 1|3, -4», dtype='«int32|int64»')"
_FACTOR = "«2|3|0.5|0.2|1.05|1.5|2.1|0.7»"
_ALIGNMENT = "«align_mode=0|align_mode=1|align_corners=True»"
_SEQUENCES = "last[0]"
_LENGTHS = "(x[0, 0].argmax(0) + 1).astype('int32')"
_SCORES = "F.sigmoid(k(1, 3, 30) + x[:, :3, :1, 0])"
_BOXES = "boxes(1, 30) + x[:, :1, :1, 0].abs()"

TEMPLATES = {
    "convolution": [
        f"F.conv2d(x, k(«6, 4, 2, 3|4, 4, 1, 1|1, 4, 3, 3»), None, {_STRIDE}, {_PADDING}, «1|2»)",
        f"F.conv2d({_IMAGE}, weight=k(«4|8», 1, 3, 3), groups=4, stride={_STRIDE}, "
        f"padding={_PADDING})",
        f"F.conv2d_transpose({_IMAGE}, weight=k(4, «1|3», 3, «2|3»), groups=«1|2|4», "
        f"stride=«2|[3, 2]», padding={_PADDING}, output_padding=«0|1», dilation=«1|2»)",
        "F.conv2d(x, k(3, 4, «5, 5|7, 6»), padding=«3|'SAME'|[3, 4, 2, 3]»)",
        "F.conv1d(x[0].transpose([1, 0, 2]), k(3, 4, 2), stride=«1|2», padding=«0|1|'SAME'»)",
        f"F.conv3d({_VOLUME}, k(2, 4, 2, 1, 3), stride=«1|2», padding=«0|1|'SAME'|'VALID'»)",
        f"F.conv3d_transpose({_VOLUME}, k(4, 2, 2, 3, 3), stride=2, padding=«0|1», "
        "output_padding=«0|1»)",
        "F.unfold(x, «2|[1, 3]», «1|2», «0|1|[0, 1, 2, 0]», «1|2»)",
    ],
    "pooling": [
        f"F.max_pool2d({_IMAGE}, kernel_size={_KERNEL}, stride=«None|{_STRIDE}», "
        f"padding={_PADDING}, ceil_mode={_BOOL})",
        f"F.avg_pool2d({_IMAGE}, kernel_size={_KERNEL}, stride=«None|{_STRIDE}», "
        f"padding={_PADDING}, ceil_mode={_BOOL}, exclusive={_BOOL})",
        "F.«avg|max»_pool2d(x[:, :, :2], [«3|4», 2])",
        f"F.«avg|max»_pool3d({_VOLUME}, 2, «1|2», «0|1|'SAME'», ceil_mode={_BOOL})",
        "F.adaptive_«avg|max»_pool2d(x, «1|2|3|[1, 4]|[6, 2]»)",
        f"F.adaptive_avg_pool3d({_VOLUME}, «1|2»)",
        "F.max_pool2d(x, «2|3», «1|2», «0|1», return_mask=True)",
        "F.local_response_norm(x[:1, :, :1, :3].reshape([1, 4, 1, 3]), «2|3»)",
    ],
    "interpolation": [
        f"F.interpolate({_IMAGE}, scale_factor=«{_FACTOR}|[{_FACTOR}, {_FACTOR}]», "
        f"mode=«'nearest'|'bilinear', {_ALIGNMENT}|'bicubic', align_corners={_BOOL}»)",
        "F.interpolate(x, size=«[«1|2|5|14», «1|3|9|13»]|[n[3] + 1, 4]», "
        f"mode=«'nearest'|'bilinear', {_ALIGNMENT}|'bicubic', align_corners={_BOOL}»)",
        f"F.interpolate(x[0], «scale_factor={_FACTOR}|size=[«1|4|11»]», mode='linear', "
        f"{_ALIGNMENT})",
        f"F.interpolate({_VOLUME}, «scale_factor={_FACTOR}|size=[«1|4», 2, 11]», "
        f"mode=«'nearest'|'trilinear', {_ALIGNMENT}»)",
        "C.nearest_interp(x, None, None, None, 'NCHW', -1, «1|5|13», «2|13», [], 'nearest', "
        "True, 1)",
        "F.grid_sample(x, last[..., :2], '«bilinear|nearest»', '«zeros|border|reflection»', "
        f"{_BOOL})",
        f"F.affine_grid(k(2, 2, 3) + x.mean(), [2, 1, «1|3», «2|5»], {_BOOL})",
        f"F.affine_grid(k(2, 3, 4) + x.mean(), [2, 1, 2, 3, 4], {_BOOL})",
    ],
    "layers": [
        f"F.batch_norm({_IMAGE}, running_mean=k(4), running_var=k(4, seed=2).abs(), "
        "weight=«None|k(4, seed=3)», bias=«None|k(4, seed=4)», epsilon=«0.1|1e-5»)",
        "F.layer_norm(last, 4, «None|k(4)», «None|k(4, seed=2)», «0.001|1e-5»)",
        "F.instance_norm(x, weight=«None|k(4)», bias=«None|k(4, seed=2)», eps=0.1)",
        f"F.group_norm({_IMAGE}, num_groups=«1|2», weight=«None|k(4)», bias=«None|k(4, seed=2)»)",
        f"F.normalize(x, «1|2|3», {_AXIS})",
        f"F.«softmax|log_softmax»(x * «1|30», {_AXIS})",
        f"F.pad({_IMAGE}, pad=«[1, 0, 0, 1]|[0, 0, 1, 1]», value=«0.0|1.5», "
        "mode='«constant|reflect|replicate|circular»')",
        f"F.pad({_DATA}, [0, 1, «0|2», 0, 0, 2, «0|3», 0], value=«0.0|2.0»)",
        f"F.pixel_shuffle({_IMAGE}, upscale_factor=«1|2»)",
        "F.pixel_unshuffle(k(1, 2, 4, 6) + x.mean(), 2)",
        f"F.channel_shuffle({_IMAGE}, groups=«1|2|4»)",
        "«F.maxout(x, «2|4»)|F.maxout(last, 2, «3|-1»)»",
        "F.embedding(x.argmax(1), k(4, 3), padding_idx=«None|0|1|-1»)",
        "F.dropout(x, 0.25, training=False, mode='«upscale_in_train|downscale_in_infer»')",
        "F.scaled_dot_product_attention(last, last, last * 2, training=False)",
    ],
    "recurrent": [
        f"rnn({_SEQUENCES}, '«LSTM|GRU|RNN_TANH|RNN_RELU»', «1|2», {_BOOL})",
        f"rnn({_SEQUENCES}, '«LSTM|GRU|RNN_TANH|RNN_RELU»', «1|2», {_BOOL}, {_LENGTHS})",
    ],
    "elementwise": [
        *(
            f"paddle.{name}(x * «1|3»)"
            for name in """abs ceil cos erf exp floor reciprocal sign sin square tanh round trunc
                atan sinh cosh asinh expm1""".split()
        ),
        *(
            f"paddle.{name}(F.sigmoid(x))"
            for name in "log sqrt rsqrt log2 log10 log1p tan asin acos atanh logit".split()
        ),
        "paddle.acosh(x.abs() + 1.5)",
        *(f"paddle.{name}(x.log() / x.round())" for name in ("isnan", "isinf", "isfinite")),
        "paddle.round((x * 4).round() / 2)",
        f"paddle.«abs|sign|square|trunc»({_INT})",
        *(
            f"F.{name}(x * «1|5»)"
            for name in """relu relu6 silu swish hardswish softsign sigmoid log_sigmoid mish
                tanhshrink""".split()
        ),
        *(
            f"F.{name}(x * 3«|, 0.3|, 2.0»)"
            for name in """leaky_relu elu celu softplus hardshrink softshrink thresholded_relu
                hardsigmoid""".split()
        ),
        f"F.gelu(x, {_BOOL})",
        "F.selu(x«|, 1.5, 0.5»)",
        "F.hardtanh(x«|, -0.3, 0.5»)",
        "paddle.stanh(x«|, 0.3, 2.0»)",
        "F.rrelu(x, training=False)",
        f"F.prelu({_IMAGE}, weight=k(«1|4»))",
        "paddle.incubate.nn.functional.swiglu(«last|x, x * 2»)",
        f"paddle.clip({_DATA}, «min=0|max=2|min=-3, max=4»)",
        f"paddle.scale({_DATA}, «2|2.5|-3», «0|1.5», {_BOOL})",
        f"paddle.pow(«x|{_INT}|(x * 9).astype('int64') + 5001», «0|1|2|3»)",
        "paddle.pow(x.abs() + 0.1, «0.5|-1|-0.5|x»)",
        f"{_DATA}.astype('«bool|int64|float32|float64»')",
        f"C.increment({_DATA}[0, 0, 0, 0], «1.0|2.0»)",
        "«2 / x|2 ** x|1 - x|-x»",
    ],
    "binary": [
        *(
            f"paddle.{name}(«x * 5, k(«4, 1, 1|1»)|k(4, 1, 1), x|x, x.flip(1)|"
            f"(x * 9).astype('int32'), ints(«-2|3»)|{_LARGE}, ints(«-7|3», dtype='int64')»)"
            for name in """add subtract multiply divide maximum minimum remainder floor_divide equal
                not_equal less_than less_equal greater_than greater_equal""".split()
        ),
        *(f"paddle.{name}(x.log(), k(4, 1, 1))" for name in ("fmax", "fmin")),
        "paddle.atan2(x, x.flip(1))",
        *(
            f"paddle.{family}_{name}(«x > 0, x < 1|(x * 9).astype('int32'), ints(5)»)"
            for family in ("logical", "bitwise")
            for name in ("and", "or", "xor")
        ),
        f"paddle.«logical|bitwise»_not(«x > 0|{_INT}»)",
        "paddle.where(x > 0, x, «x * x|k(4, 1, 1)|2.0»)",
        "paddle.isclose(x, x.round(), «0.2|1e-5», «0.1|1e-8»)",
        "paddle.lerp(x, k(4, 1, 1), «0.3|x»)",
        "paddle.add_n([x«|, x * 2|, x, x.exp()»])",
        "paddle.matmul(«x, x, True|x, x, False, True|last, k(4)|k(4), last, False, True|"
        "last, k(4, 2)|x[0, :, 0, 0], k(4)»)",
        "paddle.bmm(last[0], last[0].transpose([0, 2, 1]))",
        "paddle.addmm(k(2), last[0, 0], k(4, 2), «1.0|0.5», «1.0|2.0»)",
        "paddle.mv(last[0, 0], k(4))",
        "paddle.dot(«x[0, 0], x[0, 1]|x[0, 0, 0], x[0, 1, 0]»)",
        "paddle.einsum(«'nchw,ndhw->ncd', x, x|'nchw->wn', x|'...c,cd', last, k(4, 2)|"
        "'ii->i', k(3, 3) * x.mean()|'nhwc,cd,de->nhwe', last, k(4, 2), k(2, 3)»)",
    ],
    "shapes": [
        f"{_DATA}.reshape(«[0, -1]|[-1]|[0, 2, 2, -1]|[n[0], -1, n[3]]»)",
        "x.flatten(«0|1|-2», «2|3|-1»)",
        "x[:, :1].squeeze(«1|-3|[1]»)",
        "x.unsqueeze(«0|-1|[0, 2, -1]|[4, 1]»)",
        "x.transpose(«[3, 1, 0, 2]|[0, -1, 1, 2]»)",
        f"paddle.«concat|stack»([x, x * 2«|, x»], {_AXIS})",
        "paddle.split(x, «2|4|[1, -1]|[1, 2, 1]», «1|-3»)",
        "paddle.«unbind|unstack»(x, «1|-3»)",
        "x[:, :1].expand(«[-1, 3, -1, -1]|[2, -1, 4, -1, -1]»)",
        "k(4, 1, 1).expand_as(x)",
        "paddle.broadcast_tensors([x[:, :1], k(4, 1, 1)])",
        "paddle.meshgrid(x[0, 0, 0], «k(2)|x[0, 1, :, 0], k(3)»)",
        "x.tile(«[2]|[2, 1]|[1, 2, 1, 1, 2]»)",
        f"x.flip(«{_AXIS}|[0, -1]»)",
        f"paddle.roll(x, «1|-2|11», «None|{_AXIS}»)",
        f"paddle.«tril|triu»({_DATA}, «0|1|-2»)",
        f"x.repeat_interleave(«1|2», «None|{_AXIS}»)",
        "x.repeat_interleave(ints(1, 0, 3, 2), 1)",
        "x.diagonal(«0|1|-1», «1|-3», «2|-1»)",
        "paddle.diag(«x[0, 0]|x[0, 0, 0]», «0|1|-1», «0|2»)",
        "«x.detach()|x.clone()» + 1",
        "paddle.arange(«n[2]|1, n[3] + 2, 2|5, -1, -2|0.5, 3, 0.4»)",
        "paddle.linspace(«0|-1.5», «3|10», «1|4|7», '«float32|int64»')",
        "paddle.eye(«3|n[2].astype('int32')», «2|4»)",
        f"paddle.full_like({_DATA}, «0|3|2**24 + 1»)",
        "paddle.full([n[2], 2], «1.5|x.mean()», '«float32|int32»')",
        "paddle.shape(paddle.empty([n[2], 2]))",
        "«paddle.numel(x)|C.shape(x)»",
        "F.one_hot(x.argmax(1), «4|6»)",
        "F.sequence_mask(x.argmax(1) + 1, «None|3», '«int64|float32|bool»')",
    ],
    "indexing": [
        f"x[«:|0|-1», {_SLICE}, «None, |»{_SLICE}]",
        f"x[..., {_SLICE}]",
        "x[«:, [1, 0]|:, [-1, 2], :, [0, -1]|x > 0|:, k(4) > 0|:, [[0, 1], [2, 3]], None, 0»]",
        f"put(x, at[«:|0|-1», {_SLICE}, «None, |»{_SLICE}], «2.0|x.mean()|k(1, 1)»)",
        "put(x, at[:, «:2|::2|::-2|-2:»], «x[:, 1:3]|x[0, :2]|k(2, 1, 1)»)",
        "put(x, at[:, «0|-1|0, None»], x[«0, 1|:1, 2, :1»])",
        "put(last, at[..., 1:3], np.array([1, 2], 'float32'))",
        "put(x, at[«:, [1, 0]|x > 0|:, [-1, 2], :, [0, -1]|:, k(4) > 0»], «2.0|x.mean()»)",
        f"paddle.gather({_DATA}, «{_INDICES}|ints(1)[0]|ints(1, 0).unsqueeze(1)», «1|-3»)",
        f"paddle.index_select(x, {_INDICES}, «1|-3»)",
        "paddle.gather_nd(x, ints(0, -1, 0, 2).reshape(«[2, 2]|[2, 1, 2]»))",
        "paddle.take_along_axis(x, x.argsort(1)[:, :2] «- 4|», «1|-3»)",
        "paddle.index_sample(last[0, 0], last[0, 0].argsort(1)[:, :2])",
        "paddle.put_along_axis(x, x.argsort(1)[:, :2], x[:, 2:] * 2, 1, "
        f"'«assign|add|mul|amax|amin»', {_BOOL}, False)",
        f"paddle.scatter(x[0], ints(«2, 0|-1, 1»), x[0, :2] * 2, {_BOOL})",
        "paddle.scatter(x[0], ints(1, 1), x[0, :2] * 2, False)",
        "paddle.scatter_nd_add(x[0], ints(2, «0|2|-1»).unsqueeze(1), x[0, :2])",
        "paddle.index_add(x, ints(2, «0|2»), «1|-3», x[:, :2])",
        "x.masked_fill(«x|k(4, 1, 1)» > 0, «2.0|float('-inf')»)",
        "x.masked_select(x > «0|9»)",
        "paddle.nonzero(«x > 0|x.round()|x > 9»)",
        "paddle.crop(x, [1, «2|-1», 1, 1], «None|[0, 1, 0, 0]»)",
    ],
    "reductions": [
        *(
            f"«x|{_INT}».{name}({_AXES}, keepdim={_BOOL})"
            for name in ("sum", "max", "min", "amax", "amin")
        ),
        *(f"x.{name}({_AXES}, keepdim={_BOOL})" for name in ("mean", "logsumexp", "var")),
        f"(x * 0.1 + 1).prod({_AXES}, keepdim={_BOOL})",
        f"{_LARGE}.«sum|max|min|cumsum»(1)",
        *(f"(x > «0|2|-2»).{name}({_AXES}, keepdim={_BOOL})" for name in ("any", "all", "sum")),
        *(
            f"«x|x.round()».{name}(«None|{_AXIS}», {_BOOL}, '«int32|int64»')"
            for name in ("argmax", "argmin")
        ),
        f"«x|{_INT}».cumsum(«None|{_AXIS}»)",
        f"C.cumsum(x, {_AXIS}, False, {_BOOL}, {_BOOL})",
        f"x.cumprod({_AXIS})",
        f"paddle.topk(x, «1|3», «1|-3», {_BOOL})",
        f"«x|x.round()».«sort|argsort»({_AXIS}, {_BOOL}, stable=True)",
        f"paddle.linalg.norm(x, «0|1|2|3|float('inf')|float('-inf')», «None|{_AXIS}», {_BOOL})",
        f"paddle.linalg.norm(x, 'fro', «[1, 2]|[-2, -1]», {_BOOL})",
        f"paddle.bucketize(x.round(), paddle.arange(-1.0, 2.0), {_BOOL}, {_BOOL})",
    ],
    "detection": [
        "V.yolo_box(F.conv2d(x, k(14, 4, 1, 1) * 0.5), ints(60, 90).tile([n[0], 1]), "
        f"[5, 7, 16, 9], 2, «0.01|0.5», «8|32», {_BOOL}, scale_x_y=«1.0|1.2»)",
        "V.yolo_box(F.conv2d(x, k(16, 4, 1, 1) * 0.5), ints(60, 90).tile([n[0], 1]), "
        "[5, 7, 16, 9], 2, 0.3, 8, iou_aware=True, iou_aware_factor=«0.5|0.2»)",
        "V.box_coder(boxes(5), «[0.1, 0.1, 0.2, 0.3]|boxes(5, seed=2)», "
        f"boxes(3, seed=3) + x.mean(), 'encode_center_size', {_BOOL})",
        "V.box_coder(boxes(5), «[0.1, 0.1, 0.2, 0.3]|boxes(5, seed=2) * 0.1», "
        f"k(5, 5, 4) + x.mean(), 'decode_center_size', {_BOOL}, «0|1»)",
        f"V.prior_box(x, x.tile([4, 3]), [2.0, 5.0], «None|[4.0, 9.0]», «[1.0]|[2.0, 0.5, 3.0]», "
        f"flip={_BOOL}, clip={_BOOL}, steps=«[0.0, 0.0]|[3.0, 2.0]», "
        f"min_max_aspect_ratios_order={_BOOL})",
        "V.roi_align(x[:1].tile([2, 1, 1, 1]) * k(2, 1, 1, 1), boxes(5) - 1, ints(«2, 3|0, 5»), "
        f"«2|(3, 1)», «1.0|0.5», «-1|2», {_BOOL})",
        "V.deform_conv2d(x, F.conv2d(x, k(18, 4, 1, 1)), k(2, 4, 3, 3), padding=1)",
        "V.deform_conv2d(x, F.conv2d(x, k(36, 4, 1, 1), stride=2), k(2, 2, 3, 3), None, 2, 2, 2, "
        "2, 2, F.sigmoid(F.conv2d(x, k(18, 4, 1, 1), stride=2)))",
        "V.nms(boxes(30) + x.mean(), «0.1|0.5»«|, k(30)»)",
        f"C.multiclass_nms3({_BOXES}, {_SCORES}, None, «0.05|0.6|1.0», «-1|10|100», «-1|5|100», "
        f"«0.2|0.45», {_BOOL}, «1.0|0.9», «-1|0|2»)",
        f"C.multiclass_nms3({_BOXES}, {_SCORES}, None, 0.2, 20, 30, 0.7, True, «1.0|0.8», -1)",
        f"V.matrix_nms({_BOXES}, {_SCORES}, «0.05|0.6», «0.0|0.3», «-1|10|100», «-1|5», {_BOOL}, "
        f"2.0, «-1|0», {_BOOL}, True)",
    ],
}
"""For each group of ops, the templates of its expressions."""


def choose_variant(template, rng):
    """Return `template` with each of its choices made, the innermost first."""
    while _CHOICE.search(template):
        template = _CHOICE.sub(lambda match: rng.choice(match[1].split("|")), template)
    return template


def generate_variants(group, variants_per_template, seed=0):
    """Return distinct expressions. A template with many choices has up to 4 times as many."""
    rng = random.Random(seed)
    expressions = []
    for template in TEMPLATES[group]:
        weight = min(1 + template.count("«") // 3, 4) if variants_per_template > 1 else 1
        for _ in range(variants_per_template * weight):
            expressions.append(choose_variant(template, rng))
    return list(dict.fromkeys(expressions))
