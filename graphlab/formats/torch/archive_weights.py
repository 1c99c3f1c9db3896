"""The weights in a .pt2 archive, as lazy tensors. Nothing is unpickled."""

import zipfile

import msgspec
import numpy as np
import onnx_ir as ir

from graphlab.errors import GraphlabError
from graphlab.formats.torch import schema
from graphlab.formats.torch.pickled_tensors import InnerTensors, TensorView, find_inner_tensors
from graphlab.formats.torch.subclasses import WeightData
from graphlab.formats.torch.zip_archive import ZipArchive
from graphlab.model.types import ELEMENT_TYPES
from graphlab.system.source_files import get_zip_data_offset

MAX_PICKLE_BYTES = 2**20
"""The pickle of a tensor subclass holds only metadata, which takes about a kilobyte."""

_WEIGHT_GROUPS = ("weights", "constants")
"""The subdirectories of data/ that hold tensors."""
_INVALID_SIZE = -1
"""Replaces a symbolic size, which no weight can have, so that the bounds check rejects it."""


class WeightReader:
    """Reads the weights of the program `program_name` in `archive`."""

    def __init__(self, archive: ZipArchive, program_name: str) -> None:
        self._archive = archive
        self._payloads: dict[str, tuple[str, schema.Payload]] = {}
        """For each weight, the name of its entry and its description."""
        for group in _WEIGHT_GROUPS:
            self._read_payload_config(group, program_name)
        self._is_big_endian = (
            "byteorder" in archive.entries and archive.read_entry("byteorder").strip() == b"big"
        )

    def _read_payload_config(self, group: str, program_name: str) -> None:
        archive = self._archive
        if f"data/{group}/{program_name}.pt" in archive.entries:
            raise GraphlabError(
                f"{archive.name} keeps its {group} pickled, which could run code. Export it again."
            )
        config_name = f"data/{group}/{program_name}_{group}_config.json"
        if config_name not in archive.entries:
            return
        config_json = archive.read_entry(config_name)
        payloads = msgspec.json.decode(config_json, type=schema.PayloadConfig).config
        for name, payload in payloads.items():
            self._payloads[name] = (f"data/{group}/{payload.path_name}", payload)

    def read_weight(self, name: str) -> WeightData:
        """The weight with `name` in the state dict. Raises KeyError if the archive lacks it."""
        entry_name, payload = self._payloads[name]
        tensor_meta = payload.tensor_meta
        if payload.use_pickle or tensor_meta is None:
            return self._read_subclass_weight(name, entry_name)
        view = TensorView(
            storage_key=entry_name,
            dtype=schema.DTYPES[tensor_meta.dtype],
            sizes=[_to_static_size(size) for size in tensor_meta.sizes],
            strides=[_to_static_size(stride) for stride in tensor_meta.strides],
            offset=_to_static_size(tensor_meta.storage_offset),
        )
        byte_range = range(self._archive.entries[entry_name].file_size)
        return self._make_lazy_tensor(name, view, entry_name, byte_range)

    def _read_subclass_weight(self, name: str, entry_name: str) -> WeightData:
        try:
            inner_tensors, byte_ranges = self._parse_nested_archive(entry_name)
        except (zipfile.BadZipFile, KeyError, ValueError) as error:
            cause = f": {error}" if isinstance(error, ValueError) else ""
            raise GraphlabError(
                f"{self._archive.name} keeps weight {name!r} pickled{cause}. "
                "Unpickling could run code. Export it with plain tensors, "
                "or if you trust the file pass torch.export.load(path) to gl.load."
            ) from None
        entry_size = self._archive.entries[entry_name].file_size

        def make_weight(weight_name: str, source: TensorView | InnerTensors) -> WeightData:
            if isinstance(source, dict):
                return {
                    attribute: make_weight(f"{weight_name}.{attribute}", inner_source)
                    for attribute, inner_source in source.items()
                }
            byte_range = byte_ranges[source.storage_key]
            if byte_range.stop > entry_size:
                raise zipfile.BadZipFile(f"a storage of {entry_name!r} runs past its end")
            return self._make_lazy_tensor(weight_name, source, entry_name, byte_range)

        return make_weight(name, inner_tensors)

    def _parse_nested_archive(self, entry_name: str) -> tuple[InnerTensors, dict[str, range]]:
        """The tensors in an entry that `torch.save` wrote, and the byte range of each storage.

        Such an entry is itself a ZIP archive, of one pickle and one file for each storage.
        """
        with self._archive.open_entry(entry_name) as stream, zipfile.ZipFile(stream) as zip_file:
            entries = {info.filename.partition("/")[2]: info for info in zip_file.infolist()}
            if entries["data.pkl"].file_size > MAX_PICKLE_BYTES:
                raise ValueError(f"its pickle is larger than {MAX_PICKLE_BYTES:,} bytes")
            inner_tensors = find_inner_tensors(zip_file.read(entries["data.pkl"]))
            byte_ranges = {}
            for name, info in entries.items():
                if name.startswith("data/") and info.compress_type == zipfile.ZIP_STORED:
                    start = get_zip_data_offset(stream, info)
                    byte_ranges[name.removeprefix("data/")] = range(start, start + info.file_size)
        return inner_tensors, byte_ranges

    def _make_lazy_tensor(
        self, name: str, view: TensorView, entry_name: str, byte_range: range
    ) -> ir.TensorProtocol:
        """`byte_range` is the position of the view's storage in the entry."""
        extent = self._archive.get_extent(entry_name)
        element_type = ELEMENT_TYPES[view.dtype]
        dtype = element_type.numpy()
        element_count = len(byte_range) // dtype.itemsize
        if not _is_within_storage(view, element_count):
            raise GraphlabError(
                f"{self._archive.name} is damaged: weight {name!r} with sizes {view.sizes}, "
                f"strides {view.strides} and offset {view.offset} reaches outside its storage of "
                f"{element_count:,} elements. Export it again."
            )
        is_big_endian = self._is_big_endian  # so that the closure does not keep the archive alive

        def load_tensor() -> ir.TensorProtocol:
            stop = byte_range.start + element_count * dtype.itemsize
            storage = extent.read_bytes()[byte_range.start : stop].view(dtype)
            if is_big_endian:
                storage = storage.byteswap()
            byte_strides = [stride * dtype.itemsize for stride in view.strides]
            array = np.lib.stride_tricks.as_strided(
                storage[view.offset :], view.sizes, byte_strides, writeable=False
            )
            return ir.Tensor(array, element_type)

        shape = ir.Shape(view.sizes, frozen=True)
        return ir.LazyTensor(load_tensor, element_type, shape, cache=True, name=name)


def _to_static_size(size: schema.Size) -> int:
    return _INVALID_SIZE if size.as_int is None else size.as_int


def _is_within_storage(view: TensorView, element_count: int) -> bool:
    """Whether `view` indexes only the first `element_count` elements of its storage."""
    last_index = view.offset
    for size, stride in zip(view.sizes, view.strides, strict=True):
        last_index += (size - 1) * stride
    if min([*view.sizes, *view.strides, view.offset]) < 0:
        return False
    is_empty = 0 in view.sizes
    return is_empty or last_index < element_count
