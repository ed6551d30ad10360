"""Import a float .tflite model as a graph.

Upsampling, padding and reshaping each have many equivalent operator sequences. Operators that only move data are
therefore not parsed: the model is run once, and their effect is inferred from their input and output values.
"""

from collections.abc import Sequence

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from spudsort.arrays import Array
from spudsort_tools.graph.executor import run_float_graph, run_node
from spudsort_tools.graph.operations import INPUT_NAME, Graph, GraphNode, Operation, apply_activation

DATA_MOVEMENT_OPERATORS = {
    "RESHAPE",
    "EXPAND_DIMS",
    "SQUEEZE",
    "TILE",
    "BROADCAST_TO",
    "GATHER",
    "PAD",
    "RESIZE_NEAREST_NEIGHBOR",
}
ACTIVATION_OPERATORS = {"RELU": "relu", "RELU6": "relu6", "HARD_SWISH": "hard_silu"}
WEIGHTLESS_OPERATORS: dict[str, Operation] = {
    "ADD": "add",
    "MUL": "multiply",
    "MEAN": "mean",
    "CONCATENATION": "concatenate",
    "LOGISTIC": "sigmoid",
}
FUSED_ACTIVATIONS = {0: "linear", 1: "relu", 3: "relu6"}
PADDING_MODES = ("same", "valid")
OPERATOR_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
MAX_PADDING_CANDIDATES = 49
RAW_HEADS_REMEDY = "Save the model with its raw heads as outputs, before any decoding."


def import_tflite(flatbuffer: bytes, probe_image: Array, head_shapes: Sequence[tuple[int, ...]]) -> Graph:
    """Convert `flatbuffer` to a graph, and verify that both compute the same outputs for `probe_image`.

    Raise ValueError, with the remedy, if the outputs do not match `head_shapes` or an operator is not supported.
    """
    importer = _GraphImporter(flatbuffer, probe_image)
    outputs_by_size = {importer.get_tensor(index).size: index for index in importer.subgraph.outputs}
    if sorted(outputs_by_size) != sorted(int(np.prod(shape)) for shape in head_shapes):
        output_shapes = [importer.get_tensor(index).shape for index in importer.subgraph.outputs]
        raise ValueError(
            f"has the output shapes {output_shapes}, but the classes and heads in the --describe file imply "
            f"{list(head_shapes)}. Check that file. {RAW_HEADS_REMEDY}"
        )
    for operator in importer.subgraph.operators:
        importer.import_operator(operator)
    head_indices = [outputs_by_size[int(np.prod(shape))] for shape in head_shapes]
    graph = Graph(tuple(importer.nodes.values()), tuple(importer.producers[index][0] for index in head_indices))
    tensors = run_float_graph(graph, probe_image)
    for name, tensor_index, shape in zip(graph.outputs, head_indices, head_shapes, strict=True):
        actual = tensors[name]
        expected = importer.get_tensor(tensor_index).reshape(shape)
        if actual.shape != shape or np.abs(actual - expected).max() > 0.005 * np.abs(expected).max():
            raise ValueError(f"combines operators in a way that is not supported in int8. {RAW_HEADS_REMEDY}")
    return graph


class _GraphImporter:
    def __init__(self, flatbuffer: bytes, probe_image: Array) -> None:
        self._model = schema.ModelT.InitFromPackedBuf(flatbuffer)
        self.subgraph = self._model.subgraphs[0]
        interpreter = Interpreter(
            model_content=flatbuffer,
            experimental_preserve_all_tensors=True,
            experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        )
        interpreter.allocate_tensors()
        input_index = self.subgraph.inputs[0]
        interpreter.set_tensor(input_index, probe_image)
        interpreter.invoke()
        self.get_tensor = interpreter.get_tensor
        self.nodes: dict[str, GraphNode] = {}
        # By tensor index: the name of the producing node, and the index of its output before any data movement.
        self.producers = {input_index: (INPUT_NAME, input_index)}

    def import_operator(self, operator: schema.OperatorT) -> None:
        operator_code = self._model.operatorCodes[operator.opcodeIndex]
        operator_name = OPERATOR_NAMES[max(operator_code.builtinCode, operator_code.deprecatedBuiltinCode)]
        output_index = operator.outputs[0]
        variable_inputs = [index for index in operator.inputs if index in self.producers]
        if not variable_inputs:
            return
        if operator_name in DATA_MOVEMENT_OPERATORS:
            self.producers[output_index] = self.producers[variable_inputs[0]]
            return
        tensor_name = self.subgraph.tensors[output_index].name.decode().partition(";")[0]
        name = f"{'/'.join(tensor_name.split('/')[-2:])}#{output_index}"
        inputs = tuple(map(self._resolve_input, variable_inputs))
        self.nodes[name] = self._build_node(operator_name, name, inputs, operator)
        fused_activation_code = getattr(operator.builtinOptions, "fusedActivationFunction", 0)
        activation = ACTIVATION_OPERATORS.get(operator_name) or FUSED_ACTIVATIONS.get(fused_activation_code)
        self.producers[output_index] = apply_activation(self.nodes, name, activation or "unknown"), output_index

    def _build_node(
        self, operator_name: str, name: str, inputs: tuple[str, ...], operator: schema.OperatorT
    ) -> GraphNode:
        options = operator.builtinOptions
        channel_count = self.get_tensor(operator.outputs[0]).shape[-1]
        constants = [self.get_tensor(index) for index in operator.inputs if index >= 0 and index not in self.producers]
        if operator_name in ("CONV_2D", "DEPTHWISE_CONV_2D"):
            kernel, bias, *_ = *constants, np.zeros(channel_count, np.float32)
            kernel_shape = (*kernel.shape[1:3], self.get_tensor(operator.inputs[0]).shape[-1], -1)
            return GraphNode(
                name=name,
                operation="conv" if operator_name == "CONV_2D" else "depthwise",
                inputs=inputs,
                weights=(kernel.transpose(1, 2, 3, 0).reshape(kernel_shape), bias),
                stride=options.strideW,
                padding=PADDING_MODES[options.padding],
            )
        if operator_name == "MAX_POOL_2D":
            return GraphNode(
                name=name,
                operation="max_pool",
                inputs=inputs,
                stride=options.strideW,
                padding=PADDING_MODES[options.padding],
                pool_size=options.filterWidth,
            )
        if operator_name == "LEAKY_RELU":
            return GraphNode(name=name, operation="leaky_relu", inputs=inputs, negative_slope=options.alpha)
        if operator_name in ACTIVATION_OPERATORS:
            return _make_affine_node(name, inputs, channel_count, gain=1, offset=0)
        if operator_name in ("ADD", "MUL") and constants and constants[0].size in (1, channel_count):
            constant = constants[0].ravel()
            if operator_name == "MUL":
                return _make_affine_node(name, inputs, channel_count, gain=constant, offset=0)
            return _make_affine_node(name, inputs, channel_count, gain=1, offset=constant)
        if operator_name in WEIGHTLESS_OPERATORS and (not constants or operator_name == "MEAN"):
            return GraphNode(name, WEIGHTLESS_OPERATORS[operator_name], inputs)
        raise ValueError(
            f"uses the operator {operator_name} at {name}, which is not supported in int8. {RAW_HEADS_REMEDY}"
        )

    def _resolve_input(self, tensor_index: int) -> str:
        """Return the name of the node that produces the tensor, adding an upsample or pad node if one is needed."""
        producer_name, source_index = self.producers[tensor_index]
        source_values = self.get_tensor(source_index)
        moved_values = self.get_tensor(tensor_index)
        if source_values.size == moved_values.size:
            return producer_name
        added_rows, added_columns = np.subtract(moved_values.shape[1:3], source_values.shape[1:3]).tolist()
        paddings = [
            ((top, added_rows - top), (left, added_columns - left))
            for top in range(added_rows + 1)
            for left in range(added_columns + 1)
        ]
        candidates = [GraphNode(f"upsample#{tensor_index}", "upsample", (producer_name,))]
        candidates += [
            GraphNode(name=f"pad#{tensor_index}", operation="pad", inputs=(producer_name,), pad_widths=pad_widths)
            for pad_widths in paddings[:MAX_PADDING_CANDIDATES]
        ]
        for node in candidates:
            if np.array_equal(run_node(node, [source_values], ()), moved_values):
                self.nodes[node.name] = node
                return node.name
        raise ValueError(
            f"rearranges the output of {producer_name} in a way that is not supported in int8. {RAW_HEADS_REMEDY}"
        )


def _make_affine_node(
    name: str, inputs: tuple[str, ...], channel_count: int, *, gain: Array | float, offset: Array | float
) -> GraphNode:
    ones = np.ones(channel_count, np.float32)
    weights = (ones * gain).reshape(1, 1, -1, 1), ones * offset
    return GraphNode(name=name, operation="depthwise", inputs=inputs, weights=weights)
