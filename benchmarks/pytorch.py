"""PyTorch models: load time, run time, and the error against eager mode in each format."""

import copy
import importlib.util
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
import zoo
from measurement import Row, compute_relative_error, measure_interleaved_ms

import graphlab as gl

AUTO = torch.export.Dim.AUTO

Inputs = tuple[torch.Tensor, ...]
Runner = Callable[..., np.ndarray | torch.Tensor]


class ModuleCase(NamedTuple):
    name: str
    module: torch.nn.Module
    # The first is exported and timed. The second has another shape.
    examples: list[Inputs]
    # For each input: axis -> torch.export.Dim, or None if its shape is static.
    dynamic_axes: list[dict[int, Any] | None]


class FirstOutput(torch.nn.Module):
    """Returns the first item of `call_model(model, *inputs)`."""

    def __init__(
        self,
        model: torch.nn.Module,
        call_model: Callable[..., Sequence[torch.Tensor]] = lambda model, x: model(x),
    ) -> None:
        super().__init__()
        self.model = model.eval()
        self.call_model = call_model

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.call_model(self.model, *inputs)[0]


def build_llama() -> FirstOutput:
    config = transformers.LlamaConfig(
        hidden_size=256,
        intermediate_size=688,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=2,
        vocab_size=2000,
    )
    llama = transformers.LlamaForCausalLM(config)
    return FirstOutput(llama, lambda model, x: model(x, use_cache=False))


def build_weight_normed_network() -> FirstOutput:
    layers = []
    for _ in range(6):
        conv = torch.nn.Conv1d(64, 64, 5, padding=2)
        layers += [torch.nn.utils.parametrizations.weight_norm(conv), torch.nn.LeakyReLU()]
    return FirstOutput(torch.nn.Sequential(*layers), lambda model, x: [model(x)])


def generate_cases() -> Iterator[ModuleCase]:
    torch.manual_seed(0)
    images = [(torch.randn(batch_size, 3, 224, 224),) for batch_size in (2, 3)]
    tokens = [(torch.randint(1000, 2000, shape),) for shape in ((2, 64), (3, 17))]
    batch_axes = [{0: AUTO}]
    token_axes = [{0: AUTO, 1: AUTO}]
    load_pretrained = transformers.AutoModel.from_pretrained

    yield ModuleCase("ResNet-50", zoo.load_module("resnet50"), images, batch_axes)
    yield ModuleCase(
        "ViT", FirstOutput(load_pretrained("google/vit-base-patch16-224")), images, batch_axes
    )
    yield ModuleCase("GPT-2", zoo.load_module("gpt2"), tokens, token_axes)
    yield ModuleCase(
        "BERT", FirstOutput(load_pretrained("google-bert/bert-base-uncased")), tokens, token_axes
    )
    yield ModuleCase("Llama, 4 layers", build_llama(), tokens, token_axes)

    whisper = FirstOutput(
        load_pretrained("openai/whisper-tiny"),
        lambda model, x, ids: model(x, decoder_input_ids=ids, use_cache=False),
    )
    speech = [
        (torch.randn(1, 80, 3000), torch.randint(1000, 2000, (1, length))) for length in (8, 5)
    ]
    yield ModuleCase("Whisper-tiny", whisper, speech, [None, {1: AUTO}])

    lstm = FirstOutput(torch.nn.LSTM(64, 256, 2, batch_first=True))
    sequences = [(torch.randn(batch_size, 50, 64),) for batch_size in (4, 3)]
    yield ModuleCase("LSTM", lstm, sequences, batch_axes)

    network = build_weight_normed_network()
    signals = [(torch.randn(shape),) for shape in ((2, 64, 2000), (3, 64, 77))]
    yield ModuleCase("weight-normed", network, signals, [{0: AUTO, 2: AUTO}])


def make_graphlab_runner(model: gl.Model) -> Runner:
    def run_model(*inputs: torch.Tensor) -> np.ndarray:
        outputs = gl.run(model, inputs)
        return next(iter(outputs.values()))

    return run_model


def generate_runners(model: gl.Model, directory: Path) -> Iterator[tuple[str, Runner]]:
    """Yield a named runner for `model`, and one for each format that it converts to."""
    yield "gl.run", make_graphlab_runner(model)
    yield "ONNX", make_graphlab_runner(gl.convert(model, "onnx", verify=False).model)

    source_path = directory / "saved.py"
    model.save(source_path)
    spec = importlib.util.spec_from_file_location("saved", source_path)
    python_module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(python_module)
    yield ".py", python_module.Model()

    archive_path = directory / "saved.pt2"
    model.save(archive_path)
    yield ".pt2", torch.export.load(archive_path).module()


def run_in_float64(module: torch.nn.Module, example: Inputs) -> np.ndarray:
    float64_module = copy.deepcopy(module).double()
    float64_inputs = [x.double() if x.is_floating_point() else x for x in example]
    return float64_module(*float64_inputs).numpy()


def measure_errors(case: ModuleCase, model: gl.Model, directory: Path) -> Row:
    eager_outputs = [case.module(*example).numpy() for example in case.examples]
    float64_output = run_in_float64(case.module, case.examples[0])
    row: Row = {"eager against float64": compute_relative_error(eager_outputs[0], float64_output)}
    for name, runner in generate_runners(model, directory):
        errors = []
        for example, expected in zip(case.examples, eager_outputs, strict=True):
            actual = np.asarray(runner(*example))
            errors.append(compute_relative_error(actual, expected))
        row[f"{name} error"] = max(errors)
    return row


def measure_case(case: ModuleCase, directory: Path) -> Row:
    path = directory / "model.pt2"
    example = case.examples[0]
    dynamic_shapes = tuple(case.dynamic_axes)
    if isinstance(case.module, FirstOutput):
        dynamic_shapes = (dynamic_shapes,)  # torch.export treats `*inputs` as one argument.
    program = torch.export.export(case.module, example, dynamic_shapes=dynamic_shapes)
    torch.export.save(program, path)

    load_ms, torch_load_ms = measure_interleaved_ms(
        lambda: gl.load(path).to_networkx(), lambda: torch.export.load(path), round_count=3
    )
    model = gl.load(path)
    exported_module = program.module()
    run_ms, torch_run_ms = measure_interleaved_ms(
        lambda: gl.run(model, example), lambda: exported_module(*example), round_count=7
    )
    row: Row = {
        "model": case.name,
        "load ms": load_ms,
        "torch.export.load ms": torch_load_ms,
        "sooner": torch_load_ms / load_ms,
        "run ms": run_ms,
        "run ratio": run_ms / torch_run_ms,
    }
    return row | measure_errors(case, model, directory)


def generate_rows() -> Iterator[Row]:
    for case in generate_cases():
        with (
            tempfile.TemporaryDirectory() as directory,
            torch.no_grad(),
            warnings.catch_warnings(action="ignore"),
        ):
            yield measure_case(case, Path(directory))
