"""The side of `paddle_programs` that runs in Paddle's environment."""

import functools

import numpy as np
import paddle

F = paddle.nn.functional


def make_constant(*shape, seed=1):
    return paddle.assign(np.random.default_rng(seed).standard_normal(shape, dtype=np.float32))


def make_integers(*values, dtype="int32"):
    return paddle.assign(np.array(values, dtype))


def make_boxes(*shape, seed=1):
    """Return boxes (x1, y1, x2, y2) that often overlap."""
    rng = np.random.default_rng(seed)
    starts = rng.uniform(0, 6, (*shape, 2))
    corners = np.concatenate([starts, starts + rng.uniform(2, 8, starts.shape)], -1)
    return paddle.assign(corners.astype(np.float32))


def assign_item(x, index, value):
    return paddle.static.setitem(x * 1, index, value)


def run_recurrent_op(x, mode, layer_count, is_bidirectional, lengths=None):
    """Return the output and the final states for `x`, which is [time, batch, 4]."""
    hidden_size = 3
    row_count = hidden_size * {"LSTM": 4, "GRU": 3}.get(mode, 1)
    direction_count = 2 if is_bidirectional else 1
    cell_count = layer_count * direction_count
    matrices = []
    for cell in range(cell_count):
        input_size = 4 if cell < direction_count else direction_count * hidden_size
        matrices.append(make_constant(row_count, input_size, seed=cell))
        matrices.append(make_constant(row_count, hidden_size, seed=10 + cell) * 0.5)
    biases = [make_constant(row_count, seed=20 + index) for index in range(2 * cell_count)]
    states = []
    for seed in range(2 if mode == "LSTM" else 1):
        states.append(make_constant(cell_count, 1, hidden_size, seed=seed) * x[:1, :, :1])
    output, _, final_states = paddle._C_ops.rnn(
        *(x, states, matrices + biases, lengths, paddle.zeros([1], "uint8"), 0.0),
        *(is_bidirectional, 4, hidden_size, layer_count, mode, 0, True),
    )
    return [output, *final_states]


def encode_tensor(tensor):
    array = np.asarray(tensor)
    return array.dtype.str, array.shape, array.tobytes()


def evaluate_expressions(expressions, x):
    """Return (expression, tensor) for each result. An expression may have several."""
    namespace = {
        "paddle": paddle,
        "F": F,
        "C": paddle._C_ops,
        "k": make_constant,
        "ints": make_integers,
        "boxes": make_boxes,
        "put": assign_item,
        "rnn": run_recurrent_op,
        "V": paddle.vision.ops,
        "np": np,
        "at": np.s_,
        "x": x,
    }
    namespace["n"] = paddle.shape(x)
    namespace["last"] = x.transpose([0, 2, 3, 1])
    results = []
    for expression in expressions:
        value = eval(expression, namespace)
        tensors = value if isinstance(value, list | tuple) else [value]
        results += [(expression, tensor) for tensor in tensors]
    return results


def save_expressions(expressions, path_prefix, input_shape, inputs=()):
    """Return, for each of `inputs`, the results of Paddle's executor on the saved file."""
    paddle.enable_static()
    try:
        program = paddle.static.Program()
        with paddle.static.program_guard(program, paddle.static.Program()):
            x = paddle.static.data("x", input_shape)
            outputs = [tensor for _, tensor in evaluate_expressions(expressions, x)]
            executor = paddle.static.Executor(paddle.CPUPlace())
            paddle.static.save_inference_model(path_prefix, [x], outputs, executor, program=program)
            results = []
            if inputs:  # saving changes the program
                program, _, outputs = paddle.static.load_inference_model(path_prefix, executor)
            for values in inputs:
                arrays = executor.run(program, {"x": np.array(values, np.float32)}, outputs)
                results.append(list(map(encode_tensor, arrays)))
            return results
    finally:
        paddle.disable_static()


def evaluate_eagerly(expressions, x_values):
    results = evaluate_expressions(expressions, paddle.to_tensor(x_values, "float32"))
    return [(expression, encode_tensor(tensor)) for expression, tensor in results]


def compute_branch_and_loop(x):
    if x.mean() > 0:  # noqa: SIM108
        y = x * 2
    else:
        y = F.relu(x) - 1
    count = paddle.zeros([1], "int64")
    while count < 3:
        y = y + x
        count = count + 1
    return y


def compute_branch(x):
    y = x
    if x.mean() > 0:
        y = x * 2
    return y


def compute_in_place(x):
    y = x * 1
    doubled = y * 2
    y[:, 0] = 5
    y[:, 1] = doubled[:, 0]
    return y.detach() + doubled


class Recurrent(paddle.nn.Layer):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)[0]


NETWORK_FACTORIES = {
    "in_place": lambda: compute_in_place,
    "lstm": lambda: Recurrent(paddle.nn.LSTM(4, 3, 2, "bidirect")),
    "gru": lambda: Recurrent(paddle.nn.GRU(4, 3)),
    "simple_rnn": lambda: Recurrent(paddle.nn.SimpleRNN(4, 3)),
    "lstm_cell_loop": lambda: Recurrent(paddle.nn.RNN(paddle.nn.LSTMCell(4, 3))),
    "branch": lambda: compute_branch,
    "branch_and_loop": lambda: compute_branch_and_loop,
    "encoder": lambda: paddle.nn.TransformerEncoder(
        paddle.nn.TransformerEncoderLayer(16, 2, 32), 2
    ),
    "linear_3x2": lambda: paddle.nn.Linear(3, 2),
    "linear_3x4": lambda: paddle.nn.Linear(3, 4),
    "twelve_linears": lambda: paddle.nn.Sequential(*(paddle.nn.Linear(3, 3) for _ in range(12))),
    "resnet18": lambda: paddle.vision.models.resnet18(num_classes=7),
    "mobilenet_v3_small": lambda: paddle.vision.models.mobilenet_v3_small(num_classes=7),
    "shufflenet_v2_x0_25": lambda: paddle.vision.models.shufflenet_v2_x0_25(num_classes=7),
}


def build_network(name):
    """Return a layer or a function. Every call gives the same weights and parameter names."""
    paddle.seed(0)
    with paddle.utils.unique_name.guard():
        network = NETWORK_FACTORIES[name]()
    if isinstance(network, paddle.nn.Layer):
        network.eval()
    return network


# `to_static` changes a layer in place, so the eager reference is another instance.
get_eager_network = functools.cache(build_network)


def save_network(name, path_prefix, input_shape):
    input_spec = paddle.static.InputSpec(input_shape, "float32", "x")
    paddle.jit.save(
        paddle.jit.to_static(build_network(name), [input_spec], full_graph=True), path_prefix
    )


def run_network(name, x_values):
    return encode_tensor(get_eager_network(name)(paddle.to_tensor(x_values, "float32")))


def save_npz_weights(name, path):
    parameters = get_eager_network(name).parameters()
    np.savez(path, **{weight.name: weight.numpy() for weight in parameters})
