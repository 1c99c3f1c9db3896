"""Digests by which a baseline recognizes its inputs, its labels and its metric."""

import functools
import hashlib
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from graphlab.comparison.metrics import to_flat_float64
from graphlab.comparison.scoring import Metric
from graphlab.execution.input_preparation import has_raw_inputs
from graphlab.execution.inputs import Feeds
from graphlab.execution.raw_inputs import is_input_file

_DIGEST_BYTES = 16


def digest_sample(sample: object, feeds: Feeds, label: object = None) -> str:
    """Digest one set of inputs, without the names and dtypes that an export chooses.

    Text and files count as they are, since their preprocessing may round differently elsewhere.
    """
    if has_raw_inputs(sample):
        input_digests = [_digest_value(sample)]
    else:
        input_digests = [_digest_value(data) for data in feeds.values() if _is_tensor_data(data)]
    return _digest_text(combine_digests(input_digests) + _digest_value(label, reads_files=False))


def combine_digests(digests: Iterable[str]) -> str:
    """Return one digest, which does not depend on the order of `digests`."""
    return _digest_text("".join(sorted(digests)))


def digest_metric(metric: Metric) -> str:
    """Digest the global names and attributes that `metric` uses, which tell two lambdas apart.

    Its bytecode would change with the version of Python, and its source with a formatter.
    """
    function: Any = metric.func if isinstance(metric, functools.partial) else metric
    code = getattr(function, "__code__", None)
    return _digest_text(" ".join(sorted(code.co_names)) if code else type(function).__name__)


def _is_tensor_data(data: object) -> bool:
    """False for the arguments of a live module, which repeat its tensors."""
    if isinstance(data, list):
        return all(isinstance(item, np.ndarray) for item in data)
    if isinstance(data, dict):
        return all(map(np.isscalar, data.values()))
    return isinstance(data, np.ndarray)


def _digest_value(value: Any, reads_files: bool = True) -> str:
    digest_item = functools.partial(_digest_value, reads_files=reads_files)
    if reads_files and is_input_file(value):
        with open(os.path.expanduser(value), "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    if isinstance(value, str | os.PathLike) or value is None:
        return _digest_text(str(value))
    if isinstance(value, Mapping):
        return combine_digests(map(digest_item, value.items()))
    if isinstance(value, set | frozenset):
        return combine_digests(map(digest_item, value))
    if isinstance(value, list | tuple) and not all(isinstance(item, int | float) for item in value):
        return _digest_text("".join(map(digest_item, value)))
    array = np.asarray(value)
    if array.dtype.kind not in "OUST":
        return _digest_bytes(to_flat_float64(array).astype("<f8", copy=False).tobytes())
    if array.ndim:
        return digest_item(array.ravel().tolist())
    # The default repr of an object holds its address.
    return digest_item(vars(value) if hasattr(value, "__dict__") else repr(value))


def _digest_text(text: str) -> str:
    return _digest_bytes(text.encode(errors="surrogatepass"))


def _digest_bytes(data: bytes) -> str:
    return hashlib.sha256(data).digest()[:_DIGEST_BYTES].hex()
