"""Test doubles for the sorting core: tubers are coloured boxes, and the fake networks classify them by colour."""

import subprocess
import sys
from dataclasses import dataclass

import cv2
import numpy as np

from spudsort.config.site import Belt, CameraConfig, Ejector, Site
from spudsort.emulator.layout import build_camera_geometry
from spudsort.geometry.camera_model import CameraModel
from spudsort.grading.evidence import Evidence
from spudsort.grading.recipe import Recipe
from spudsort.inference.inspector import decode_inspector_output
from spudsort.inference.litert import QuantizedTensor
from spudsort.inference.model import Model
from spudsort.inference.model_files import read_model_bundle
from spudsort.inference.yolo_decoder import Detections
from spudsort.labels import CLASSES
from spudsort.replay_runner import ReplayRunner
from spudsort.sorting.fate import Fate
from spudsort.sorting.sorter import ComputeBudget, GradedTuber
from spudsort.tracking.track import Motion
from spudsort.vision.detection_region import Observation

SIZE_PX = (560, 680)
FPS = 30
TEXTURE_LENGTH_PX = 3000
HEALTHY_BGR = (0, 255, 0)
DEFECT_BGR = (0, 0, 255)

SITE_TEXT = """\
geometry:
  camera_mm: [0, 300, 900]
  points:
    - {px: [57.7, 91.6], mm: [-200, 0]}
    - {px: [1221.3, 91.6], mm: [-200, 600]}
    - {px: [1221.3, 867.4], mm: [200, 600]}
    - {px: [57.7, 867.4], mm: [200, 0]}
belt: {width_mm: 600, speed_mm_s: 1000}
ejectors:
  - {pin: 9, x_mm: 650, y_mm: [0, 300], open_ms: 10, close_ms: 8}
  - {pin: 11, x_mm: 650, y_mm: [300, 600], open_ms: 14, close_ms: 8}
"""


def run_spudsort(*arguments, cwd=None):
    command = [sys.executable, "-m", "spudsort", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, check=False)


def make_site(x_mm=650, speed_mm_s=1000, **belt_options):
    """Return a site with a vertical camera and one bank of 16 ejectors at `x_mm`. Pins equal lane indices."""
    return Site(
        geometry=build_camera_geometry(0, 900, 0, SIZE_PX, 1, 0),
        camera=CameraConfig(size_px=SIZE_PX),
        belt=Belt(width_mm=600, speed_mm_s=speed_mm_s, **belt_options),
        ejectors=[Ejector(pin=i, x_mm=x_mm, y_mm=(37.5 * i, 37.5 * (i + 1)), open_ms=12) for i in range(16)],
    )


class FakeDetector:
    """Detect green regions as `normal` tubers, and red regions as `injury`."""

    spec = read_model_bundle().spec

    def detect_objects(self, image):
        boxes = []
        probabilities = []
        for channel, grade in ((1, "normal"), (2, "injury")):
            mask = cv2.inRange(cv2.subtract(image[..., channel], image[..., 0]), 90, 255)
            component_stats = cv2.connectedComponentsWithStats(mask)[2][1:]
            boxes += [(x, y, x + width, y + height) for x, y, width, height, _ in component_stats]
            probabilities += [np.eye(len(CLASSES))[CLASSES.index(grade)]] * len(component_stats)
        return Detections(
            boxes=np.reshape(boxes, (-1, 4)) * 1.0,
            scores=np.full(len(boxes), 0.9),
            probabilities=np.reshape(probabilities, (-1, len(CLASSES))),
        )


class FakeInspector:
    """Segment green and red pixels as the tuber, and report `damaged` if most of those pixels are red."""

    spec = read_model_bundle().inspector[0]

    def inspect_crop(self, crop):
        spec = self.spec
        resized_crop = cv2.resize(crop, (spec.map_px,) * 2, interpolation=cv2.INTER_AREA).astype(np.float32)
        green, red = (((resized_crop[..., i] - resized_crop[..., 0]) / 255).clip(0, 1) for i in (1, 2))
        masks = np.zeros((*red.shape, 1 + len(spec.mapped)))
        masks[..., 0] = green + red
        masks[..., 1 + spec.mapped.index("damaged")] = red
        mask_logits = np.log((masks + 1e-3) / (1.002 - masks.clip(0, 1)))
        label_logits = np.full(1 + len(spec.defects), -6.0)
        label_logits[[0, 1 + spec.defects.index("damaged")]] = 6 if red.sum() > green.sum() else -6
        features = (np.zeros(shape[1:]) for shape in spec.output_shapes[2:])
        tensors = [QuantizedTensor(values) for values in (label_logits, mask_logits, *features)]
        return decode_inspector_output(crop, tensors, spec)


def make_graded_tuber(tuber_id):
    """Return a tuber that is damaged and ejected if `tuber_id` is a multiple of 5, and healthy otherwise."""
    is_defective = tuber_id % 5 == 0
    observation = Observation(
        x_mm=0,
        y_mm=300,
        along_mm=60,
        across_mm=50,
        length_mm=65,
        width_mm=48,
        score=0.9,
        probabilities=np.eye(len(CLASSES))[4 * is_defective],
        overlap_fraction=0,
    )
    evidence = Evidence(
        observation_count=3,
        inspection_count=1,
        overlap_fraction=0,
        length_mm=65,
        width_mm=48,
        mesh_mm=44.5,
        weight_g=77,
        solidity=0.99,
        probabilities={"damaged": 0.01 + 0.9 * is_defective},
        area_fractions={"damaged": 0.1} if is_defective else {},
        serious_defects=(),
    )
    return GradedTuber(
        tuber_id=tuber_id,
        x_mm=0,
        motion=Motion(at_s=0, belt_offset_mm=0, y_mm=300),
        observation=observation,
        evidence=evidence,
        verdict=Recipe("default").grade_evidence(evidence),
        fate=Fate.EJECTED if is_defective else Fate.PASSED,
    )


@dataclass
class Block:
    """A fake tuber, rendered as a square."""

    belt_offset_mm: float
    y_mm: float
    is_defective: bool = False
    size_mm: float = 56
    slip_mm_s: float = 0
    defect_range_mm: tuple[float, float] = (0, 0)  # the block is rendered as defective while its x is in this range
    removed_at_s: float = float("inf")


class FakeBelt:
    """Render `blocks` on a moving belt, and sort the frames with a `ReplayRunner`.

    `get_travel_mm` and `get_encoder_count` are functions of the time in seconds. `pitch_mm` replaces the belt's texture
    with periodic ribs. `draw_overlay` modifies each frame in place.
    """

    def __init__(
        self,
        blocks,
        get_travel_mm=lambda at_s: 1000 * at_s,
        site=None,
        textured=True,
        get_encoder_count=lambda at_s: None,
        model=None,
        *,
        pitch_mm=None,
        draw_overlay=lambda frame, at_s: None,
    ):
        self.blocks = blocks
        self.get_travel_mm = get_travel_mm
        self.get_encoder_count = get_encoder_count
        self.site = site or make_site()
        self.runner = ReplayRunner(self.site, model or Model(FakeDetector()))
        self._pitch_mm = pitch_mm
        self._draw_overlay = draw_overlay
        self._camera = CameraModel(self.site.geometry)
        noise = cv2.GaussianBlur(np.random.default_rng(0).normal(0, 50, (SIZE_PX[1], TEXTURE_LENGTH_PX)), (0, 0), 2.5)
        self._belt_texture = (60 + noise * textured).astype(np.uint8)
        self._lens_dirt = (np.abs(noise[:, 1000 : 1000 + SIZE_PX[0]]) * (0.3 if textured else 1)).astype(np.uint8)

    def get_x_mm(self, block, at_s):
        return block.belt_offset_mm + self.get_travel_mm(at_s) + block.slip_mm_s * at_s

    def render_frame(self, at_s):
        translation = np.array([[1.0, 0, self.get_travel_mm(at_s) % TEXTURE_LENGTH_PX], [0, 1, 0]])
        background = cv2.warpAffine(self._belt_texture, translation, SIZE_PX, borderMode=cv2.BORDER_WRAP)
        if self._pitch_mm:
            phases = 2 * np.pi * (np.arange(SIZE_PX[0]) - self.get_travel_mm(at_s)) / self._pitch_mm
            background[:] = 60 + 35 * np.sin(phases)
        frame = cv2.cvtColor(cv2.add(background, self._lens_dirt), cv2.COLOR_GRAY2BGR)
        for block in (block for block in self.blocks if at_s < block.removed_at_s):
            x_mm = self.get_x_mm(block, at_s)
            box_mm = np.array([x_mm, block.y_mm]) + np.array([[-0.5], [0.5]]) * block.size_mm
            height_mm = self.site.belt.compute_centre_height_mm(0.88 * block.size_mm)
            corners_px = self._camera.project_points(box_mm, height_mm).round().astype(int).tolist()
            is_defect_visible = block.is_defective or block.defect_range_mm[0] < x_mm < block.defect_range_mm[1]
            cv2.rectangle(frame, *corners_px, DEFECT_BGR if is_defect_visible else HEALTHY_BGR, -1)
        self._draw_overlay(frame, at_s)
        frame[0, :8, 0] = np.frombuffer(np.float64(at_s).tobytes(), np.uint8)  # a live sensor never repeats a frame
        return frame

    def run_replay(self, duration_s, dropped_indices=(), get_budget=lambda at_s: ComputeBudget.FULL):
        """Sort `duration_s` of frames, except those in `dropped_indices`, and return the finished runner."""
        for index in range(round(FPS * duration_s)):
            if index not in dropped_indices:
                at_s = index / FPS
                self.runner.process_frame(self.render_frame(at_s), at_s, self.get_encoder_count(at_s), get_budget(at_s))
        self.runner.finish_replay()
        return self.runner

    def is_hit(self, block):
        """Whether the valve of the lane under the centre of `block` is open when that centre passes the ejector."""
        for pulse in self.runner.pulses:
            ejector = self.site.ejectors[pulse.pin]
            opened_x_mm = self.get_x_mm(block, pulse.on_s + 0.012)
            closed_x_mm = self.get_x_mm(block, pulse.off_s + 0.008)
            if opened_x_mm <= ejector.x_mm <= closed_x_mm and ejector.y_mm[0] - 1 <= block.y_mm <= ejector.y_mm[1] + 1:
                return True
        return False
