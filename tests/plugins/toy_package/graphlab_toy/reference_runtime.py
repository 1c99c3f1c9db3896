"""A full-graph runtime for a built-in format: the evaluator in the onnx package."""

import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from graphlab.model import GraphRuntime, GraphSession, Model
from graphlab.model.runtime import FunctionSession


class ReferenceRuntime(GraphRuntime):
    name = "reference"
    format_keys = ("onnx",)

    def open_session(self, model: Model) -> GraphSession:
        evaluator = ReferenceEvaluator(ir.to_proto(model.ir))
        return FunctionSession(model.name, lambda feeds: evaluator.run(None, dict(feeds)))
