"""Classes of fault that were written after the cause search, without reading its source."""

from root_causes import held_out_cnn, held_out_recurrent, held_out_transformer

FAULT_CLASSES = [
    *held_out_cnn.FAULT_CLASSES,
    *held_out_transformer.FAULT_CLASSES,
    *held_out_recurrent.FAULT_CLASSES,
]
