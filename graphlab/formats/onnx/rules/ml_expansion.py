"""The pass that replaces `ai.onnx.ml`, the domain of scikit-learn's models, by standard ops."""

from graphlab.formats.onnx import opsets
from graphlab.formats.onnx.rules import inlining, ml_ops, tree_ensembles
from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.formats.onnx.rules.external_passes import derive_steps
from graphlab.model import Model
from graphlab.model.graph import walk_nodes
from graphlab.rewriting.driver import copy_model
from graphlab.rewriting.pass_types import FunctionalPass, InPlacePass, Pass, Step


@FunctionalPass
def raise_standard_opset(model: Model) -> tuple[Model, list[Step]]:
    """These exporters declare the oldest opset that suffices, which lacks the ops to expand to."""
    domains = {node.domain for node in walk_nodes(model.graph)}
    opset = model.ir.opset_imports.get("", 0)
    if ml_ops.ML_DOMAIN not in domains or opset >= ml_ops.MIN_EXPANSION_OPSET:
        return model, []
    if "" in domains:
        result = model.replace_graph(opsets.convert_opset(model, ml_ops.MIN_EXPANSION_OPSET))
    else:
        result = copy_model(model)
        result.ir.opset_imports[""] = ml_ops.MIN_EXPANSION_OPSET
    steps = derive_steps(model, result, "raise_standard_opset")
    return result, steps or [Step("raise_standard_opset", [], [], {})]


@InPlacePass
def remove_ml_import(context: OnnxContext) -> Step | None:
    """A compiler may reject a model that imports `ai.onnx.ml`, even if no op uses it."""
    model = context.model.ir
    is_used = any(node.domain == ml_ops.ML_DOMAIN for node in walk_nodes(model.graph))
    if is_used or model.functions or ml_ops.ML_DOMAIN not in model.opset_imports:
        return None
    del model.opset_imports[ml_ops.ML_DOMAIN]
    return Step("remove_ml_import", [], [], {})


EXPAND_ML_OPS: list[Pass] = [
    *inlining.INLINE_FUNCTIONS,
    raise_standard_opset,
    ml_ops.expand_scaler,
    ml_ops.expand_normalizer,
    ml_ops.expand_imputer,
    ml_ops.expand_binarizer,
    ml_ops.expand_feature_extractor,
    ml_ops.expand_linear_regressor,
    ml_ops.expand_linear_classifier,
    tree_ensembles.expand_tree_regressor,
    tree_ensembles.expand_tree_classifier,
    remove_ml_import,
]
