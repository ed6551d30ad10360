"""Detect objects in an image with an int8 YOLOv3 under LiteRT."""

from typing import Protocol

from spudsort.arrays import Image
from spudsort.errors import InputError
from spudsort.inference.litert import LiteRtNetwork
from spudsort.inference.manifest import DetectorSpec
from spudsort.inference.model_files import INVALID_MODEL_REMEDY, ModelBundle
from spudsort.inference.yolo_decoder import Detections, decode_heads

DEFAULT_MIN_SCORE = 0.25


class Detector(Protocol):
    """The detector interface that the sorter depends on."""

    spec: DetectorSpec

    def detect_objects(self, image: Image) -> Detections: ...


class LiteRtDetector:
    """Runs the detector of `bundle`, and discards boxes whose objectness is below `min_score`."""

    def __init__(self, bundle: ModelBundle, *, thread_count: int = 1, min_score: float = DEFAULT_MIN_SCORE) -> None:
        self.spec = bundle.spec
        self._bundle = bundle
        self._thread_count = thread_count
        self._min_score = min_score
        self._load_network((2 * self.spec.stride_px,) * 2)

    def detect_objects(self, image: Image) -> Detections:
        """Both dimensions of `image` must be multiples of `spec.stride_px`. A new size costs some milliseconds."""
        if image.shape[:2] != self._network.input_shape:
            self._load_network(image.shape[:2])
        return decode_heads(self._network.run_inference(image), self.spec.decoding, self._min_score)

    def get_xnnpack_coverage(self) -> tuple[int, list[str]]:
        return self._network.get_xnnpack_coverage()

    def _load_network(self, input_shape: tuple[int, int]) -> None:
        try:
            self._network = LiteRtNetwork(
                self._bundle.flatbuffer,
                input_spec=self.spec.input,
                input_shape=input_shape,
                output_shapes=self.spec.compute_head_shapes(input_shape),
                thread_count=self._thread_count,
            )
        except ValueError as error:
            raise InputError(
                f"{self._bundle.path}: is not the int8 detector of its manifest ({error}). {INVALID_MODEL_REMEDY}"
            ) from error
