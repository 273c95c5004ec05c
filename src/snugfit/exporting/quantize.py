"""An ONNX graph's matrices in 8 bits, in standard operators.

Each token's activations get a scale of their own. ONNX Runtime's quantizer takes one for the whole batch, which is
coarser, and lets a row's neighbours change its prediction.
"""

from typing import Any

import numpy as np
from onnxscript import ir

from snugfit.metrics import Array

# Without VNNI, x86 adds two products of 8-bit numbers in 16 bits, which overflows unless one side keeps to 7.
_LARGEST_WEIGHT, _LARGEST_BYTE = 64, 127
# A classifier's output layer is cheap, and its errors reach the answer undiluted.
_FEWEST_COLUMNS = 16


def quantize(graph: Any) -> None:
    """In place. Weights that nothing uses afterwards stay in the graph."""
    quantized: dict[Any, tuple[Any, Any]] = {}
    for node in list(graph):
        steps = _Steps(graph, node)
        if node.op_type == "MatMul" and (matrix := _matrix(node.inputs[1])) is not None:
            if node.inputs[0] not in quantized:
                quantized[node.inputs[0]] = steps.rows_in_bytes(node.inputs[0])
            steps.replace_with(steps.product(*quantized[node.inputs[0]], matrix))
        elif _takes_rows(node) and (matrix := _matrix(node.inputs[0])) is not None:
            steps.replace_with(steps.lookup(matrix, node.inputs[1]))


def _takes_rows(node: Any) -> bool:
    return node.op_type == "Gather" and not node.attributes.get_int("axis", 0)


def _matrix(value: Any) -> Array | None:
    """The exporter leaves a large weight's transposition to the runtime."""
    if (producer := value.producer()) is not None and producer.op_type == "Transpose":
        matrix = _matrix(producer.inputs[0])
        return None if matrix is None else matrix.T
    matrix = None if value.const_value is None else value.const_value.numpy()
    is_large = matrix is not None and matrix.ndim == 2 and min(matrix.shape) >= _FEWEST_COLUMNS
    return matrix if is_large and matrix is not None and matrix.dtype == np.float32 else None


def _rounded(matrix: Array, axis: int, largest: int) -> tuple[Array, Array]:
    scales = np.maximum(np.abs(matrix).max(axis, keepdims=True), 1e-12) / np.float32(largest)
    return np.ascontiguousarray(np.rint(matrix / scales), np.int8), scales


class _Steps:
    """Adds nodes to a graph, just before the one that they replace."""

    def __init__(self, graph: Any, node: Any) -> None:
        self.graph = graph
        self.node = node
        self.names = (f"{node.outputs[0].name}.int8.{number}" for number in range(99))

    def rows_in_bytes(self, rows: Any) -> tuple[Any, Any]:
        largest = self._add("ReduceMax", self._add("Abs", rows), np.array([-1]))
        scales = self._add("Max", largest, np.float32(1e-12))
        unit = self._add("Div", rows, scales)
        return self._add("QuantizeLinear", unit, np.float32(1 / _LARGEST_BYTE), np.uint8(128)), scales

    def product(self, rows: Any, row_scales: Any, matrix: Array) -> Any:
        weights, scales = _rounded(matrix, 0, _LARGEST_WEIGHT)
        sums = self._add("Cast", self._add("MatMulInteger", rows, weights, np.uint8(128)), to=ir.DataType.FLOAT)
        return self._add("Mul", self._add("Mul", sums, scales[0] / np.float32(_LARGEST_BYTE)), row_scales)

    def lookup(self, table: Array, ids: Any) -> Any:
        rows, scales = (self._add("Gather", part, ids) for part in _rounded(table, 1, _LARGEST_BYTE))
        return self._add("Mul", self._add("Cast", rows, to=ir.DataType.FLOAT), scales)

    def replace_with(self, value: Any) -> None:
        ir.convenience.replace_nodes_and_values(self.graph, self.node, [self.node], [], self.node.outputs, [value])

    def _add(self, operator: str, *inputs: Any, **attributes: Any) -> Any:
        node = ir.node(operator, [*map(self._value, inputs)], attributes)
        node.name = node.outputs[0].name = next(self.names)
        self.graph.insert_before(self.node, node)
        return node.outputs[0]

    def _value(self, given: Any) -> Any:
        if isinstance(given, ir.Value):
            return given
        value = ir.Value(name=(name := next(self.names)), const_value=ir.tensor(np.asarray(given), name=name))
        self.graph.register_initializer(value)
        return value
