"""The arguments that several commands take, and their parsers."""

import argparse
from pathlib import Path

import graphlab as gl


def create_parser(name: str, description: str, epilog: str) -> argparse.ArgumentParser:
    """A parser with the arguments that every command takes."""
    parser = argparse.ArgumentParser(name, description=description, epilog=epilog)
    model_help = "a model file, a directory that holds one, or hf://org/name"
    parser.add_argument("model", type=parse_source, help=model_help)
    inputs_help = "a .npy, .npz, image or WAV file, or text; generated if left out"
    parser.add_argument("--inputs", metavar="FILE_OR_TEXT", help=inputs_help)
    trusted_help = "allow TorchScript and a repository's own code, whose loading can run code"
    parser.add_argument("--trusted", action="store_true", help=trusted_help)
    return parser


def add_output_path(parser: argparse.ArgumentParser, default_name: str) -> None:
    output_help = f"the file to write; {default_name} if left out"
    parser.add_argument("output", type=Path, nargs="?", help=output_help)
    parser.add_argument(
        "-o", "--output", dest="output_option", type=Path, metavar="FILE", help="the same"
    )


def add_output_options(parser: argparse.ArgumentParser, default_name: str) -> None:
    add_output_path(parser, default_name)
    shape_help = "fix a dimension, as in batch=1, or an input, as in x=1,3,48,320; may be repeated"
    parser.add_argument(
        "--shape", type=_parse_shape, action="append", metavar="NAME=SIZE", help=shape_help
    )
    verify_help = "do not compare the saved file with the original"
    parser.add_argument("--no-verify", action="store_true", help=verify_help)


def add_decode_options(parser: argparse.ArgumentParser) -> None:
    steps_help = "run a decoder for N tokens, with its cache fed back"
    parser.add_argument("--decode-steps", type=int, metavar="N", help=steps_help)
    parser.add_argument(
        "--state-binding",
        type=_parse_binding,
        action="append",
        default=[],
        metavar="OUTPUT=INPUT",
        help="feed this output to this input in the next step; may be repeated",
    )


def load_model(options: argparse.Namespace) -> gl.Model:
    return gl.load(options.model, options.inputs, trusted=options.trusted)


def get_default_output(source: Path | str, suffix: str) -> Path:
    """Beside a local model, or in the working directory for a hub name."""
    if isinstance(source, Path):
        return (source if source.name else source.absolute()).with_suffix(suffix)
    return Path(Path(source).name.removesuffix(".onnx") + suffix)


def parse_source(text: str) -> Path | str:
    """A hub name stays text, since a `Path` would drop a slash of its prefix."""
    return text if text.startswith("hf://") else Path(text)


def parse_list(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _parse_binding(text: str) -> tuple[str, str]:
    output_name, _, input_name = text.partition("=")
    if not output_name or not input_name:
        raise argparse.ArgumentTypeError(f"{text!r} must have the form OUTPUT=INPUT")
    return output_name, input_name


def _parse_shape(text: str) -> tuple[str, int | list[int]]:
    """'batch=1' gives a size, and 'x=1,3' or 'x=1,' a shape."""
    name, _, sizes_text = text.rpartition("=")
    try:
        sizes = [int(size) for size in parse_list(sizes_text)]
    except ValueError:
        raise argparse.ArgumentTypeError(f"the sizes in {text!r} must be integers") from None
    if len(sizes) == 1 and "," not in sizes_text:
        return name, sizes[0]
    return name, sizes
