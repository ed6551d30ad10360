"""Run an int8 network under LiteRT, on images of a fixed size."""

import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import cv2
import numpy as np
from ai_edge_litert.interpreter import Interpreter

from spudsort.arrays import Array, Image
from spudsort.inference.manifest import InputSpec


@dataclass(frozen=True, slots=True)
class QuantizedTensor:
    """One network output, rows × columns × channels. Its real values are `scale * (values - zero_point)`."""

    values: Array
    scale: float = 1.0
    zero_point: int = 0


class LiteRtNetwork:
    """An interpreter for `flatbuffer`, with its tensors allocated for images of `input_shape` (rows, columns).

    `output_shapes` identify the outputs and set their order. Raises ValueError if the network is invalid, is not
    quantized, or has other output shapes.
    """

    def __init__(
        self,
        flatbuffer: bytes,
        input_spec: InputSpec,
        input_shape: tuple[int, int],
        output_shapes: Sequence[tuple[int, ...]],
        thread_count: int,
    ) -> None:
        try:
            with _suppress_native_stderr():
                interpreter = Interpreter(model_content=flatbuffer, num_threads=thread_count)
                (input_details,) = interpreter.get_input_details()
                input_dtype = input_details["dtype"]
                if input_dtype not in (np.int8, np.uint8):
                    raise ValueError(f"its input is {input_dtype.__name__}")
                interpreter.resize_tensor_input(input_details["index"], (1, *input_shape, 3))
                interpreter.allocate_tensors()
                interpreter.invoke()  # the first invocation is slow, and it sets the output shapes
        except (ValueError, RuntimeError) as error:
            raise ValueError(str(error).strip().splitlines()[0]) from error
        outputs_by_shape = {tuple(output["shape"].tolist()): output for output in interpreter.get_output_details()}
        if set(outputs_by_shape) != set(output_shapes):
            raise ValueError(f"its outputs have shapes {list(outputs_by_shape)}, not {list(output_shapes)}")

        self.input_shape = input_shape
        self._interpreter = interpreter
        self._input_index = input_details["index"]
        self._is_rgb = input_spec.channels == "rgb"
        self._outputs = [
            (outputs_by_shape[shape]["index"], *outputs_by_shape[shape]["quantization"]) for shape in output_shapes
        ]
        scale, zero_point = input_details["quantization"]
        quantized_levels = np.round(
            (np.arange(256) - input_spec.offset) / input_spec.divisor / (scale or 1.0) + zero_point
        )
        limits = np.iinfo(input_dtype)
        self._lookup_table = quantized_levels.clip(limits.min, limits.max).astype(input_dtype).view(np.uint8)

    def run_inference(self, image: Image) -> list[QuantizedTensor]:
        if self._is_rgb:
            image = cv2.cvtColor(image, cv2.COLOR_BGR2RGB)
        cv2.LUT(image, self._lookup_table, self._interpreter.tensor(self._input_index)()[0].view(np.uint8))
        self._interpreter.invoke()
        return [
            QuantizedTensor(self._interpreter.get_tensor(index)[0], scale or 1.0, zero_point)
            for index, scale, zero_point in self._outputs
        ]

    def get_xnnpack_coverage(self) -> tuple[int, list[str]]:
        """Return the number of XNNPACK partitions, and the operators that fall back to LiteRT's slower kernels."""
        operators = self._interpreter._get_ops_details()
        partition_count = sum(operator["op_name"] == "DELEGATE" for operator in operators)
        # A partition is listed after the operators that it replaces, so it overwrites their entries.
        producers = {tensor: operator for operator in operators for tensor in operator["outputs"]}
        pending_tensors = [index for index, _, _ in self._outputs]
        executed_names = set()
        while pending_tensors:
            if (producer := producers.pop(pending_tensors.pop(), None)) is not None:
                pending_tensors.extend(producer["inputs"])
                executed_names.add(producer["op_name"])
        return partition_count, sorted(executed_names - {"DELEGATE"})


@contextmanager
def _suppress_native_stderr() -> Iterator[None]:
    """LiteRT logs its delegate to standard error from C, and has no setting that disables the message.

    File descriptor 2 belongs to the whole process, so it is redirected only while no other thread exists. LiteRT prints
    the line once per process, at the first load, which the daemon does before it starts any thread.
    """
    if threading.active_count() > 1:
        yield
        return
    sys.stderr.flush()
    saved_descriptor = os.dup(2)
    null_descriptor = os.open(os.devnull, os.O_WRONLY)
    os.dup2(null_descriptor, 2)
    try:
        yield
    finally:
        os.dup2(saved_descriptor, 2)
        os.close(saved_descriptor)
        os.close(null_descriptor)
