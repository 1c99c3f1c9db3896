"""The ranges that graphlab's quantizer has calibrated, kept in the model's metadata.

One input cannot tell a corrupt zero point from a range that was calibrated on other values. The
record can: a range that is still in it is as the calibrator chose it.
"""

from graphlab.model import Model
from graphlab.model.quantization_params import QuantizationParams

_METADATA_KEY = "graphlab.calibration"


def record_calibrated_ranges(model: Model) -> None:
    """Write each per-tensor scale and zero point of the newly quantized `model` to its metadata."""
    entries = set()
    for qparams in model.quantization_table.qparams_by_value.values():
        static_qparams = qparams.resolve_static_params()
        if static_qparams is not None and static_qparams.axis is None:
            entries.add(_format_entry(static_qparams))
    if entries:
        model.ir.metadata_props[_METADATA_KEY] = " ".join(sorted(entries))


def is_calibrated_range(model: Model, qparams: QuantizationParams) -> bool:
    """Return whether the record of `model` has the resolved `qparams`."""
    entries = model.ir.metadata_props.get(_METADATA_KEY, "").split()
    return qparams.axis is None and _format_entry(qparams) in entries


def _format_entry(qparams: QuantizationParams) -> str:
    return f"{qparams.scale.item():.6g}:{qparams.zero_point.item():g}"
