"""A second set of classes of fault, written without reading the source of the cause search."""

from root_causes import second_held_out_cnn, second_held_out_recurrent, second_held_out_transformer

FAULT_CLASSES = [
    *second_held_out_cnn.FAULT_CLASSES,
    *second_held_out_transformer.FAULT_CLASSES,
    *second_held_out_recurrent.FAULT_CLASSES,
]
