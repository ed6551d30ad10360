"""Collect labelled examples: the tubers of a manually sorted crate, as the sorter inspected them."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

import cv2

from spudsort import labels
from spudsort.arrays import Array, Image
from spudsort.config.site import Site
from spudsort.errors import InputError
from spudsort.grading.recipe import PILE_OVERLAP_FRACTION
from spudsort.grading.recipe_loader import DEFAULT_RULE_KEY
from spudsort.grading.score_fusion import compute_inspection_margins, score_inspections
from spudsort.inference.inspector_spec import DEFECT_NAME_PATTERN, InspectorSpec
from spudsort.inference.model import Model
from spudsort.inference.taught_head import InspectionFeatures
from spudsort.media.video import Video
from spudsort.sorting.sorter import FrameResult, Sorter
from spudsort.teaching.duplicates import compute_fingerprint

GOOD_CLASS = "good"
REJECTS_CLASS = "rejects"
MAX_EXAMPLES_PER_CLASS = 400  # more add little accuracy, and the search for duplicates takes quadratic time
MAX_CLASS_COUNT = 8
THUMBNAIL_SIZE_PX = 96
RESERVED_CLASS_NAMES = (
    labels.NORMAL,
    labels.UNDERSIZE,
    labels.OVERSIZE,
    labels.UNINSPECTED,
    labels.UNNAMED,
    DEFAULT_RULE_KEY,
)


@dataclass(frozen=True, slots=True, eq=False)
class Example:
    """One pass of a tuber under the camera."""

    inspections: InspectionFeatures
    is_rotating: bool
    fingerprint: Array
    thumbnail: Image  # of the inspection with the highest defect margin
    at_s: float
    y_mm: float
    untaught_margin: float  # the tuber's margin without a taught head


@dataclass(slots=True)
class ExampleSet:
    """The examples of one class."""

    name: str  # GOOD_CLASS, REJECTS_CLASS or a defect's name
    examples: list[Example] = field(default_factory=list)
    skipped_count: int = 0  # tubers that were piled or not inspected

    @property
    def is_full(self) -> bool:
        return len(self.examples) >= MAX_EXAMPLES_PER_CLASS

    def add_examples(self, frame_result: FrameResult, spec: InspectorSpec) -> None:
        """Add an example for each usable track that `frame_result` finalized, until the set is full."""
        for track in frame_result.finalized_tracks:
            if not track.inspections or track.summary.overlap_fraction > PILE_OVERLAP_FRACTION:
                self.skipped_count += 1
            elif not self.is_full:
                outputs = [inspection.output for inspection in track.inspections]
                margins = compute_inspection_margins(
                    track.summary, track.inspections, spec, is_rotating=track.is_rotating
                )
                crop = outputs[int(margins.argmax())].crop
                scores = score_inspections(track.summary, track.inspections, spec, is_rotating=track.is_rotating)
                example = Example(
                    inspections=InspectionFeatures.from_outputs(outputs, margins),
                    is_rotating=track.is_rotating,
                    fingerprint=compute_fingerprint(outputs[0]),
                    thumbnail=cv2.resize(crop, (THUMBNAIL_SIZE_PX, THUMBNAIL_SIZE_PX), interpolation=cv2.INTER_AREA),
                    at_s=track.motion.at_s,
                    y_mm=track.motion.y_mm,
                    untaught_margin=scores.overall_margin,
                )
                self.examples.append(example)


def normalize_class_name(raw_name: str) -> str:
    """Return `raw_name` as a recipe key, in lower case with underscores. Raises InputError if invalid or reserved."""
    name = "_".join(raw_name.lower().replace("-", " ").split())
    if not re.fullmatch(DEFECT_NAME_PATTERN, name) or name in RESERVED_CLASS_NAMES:
        raise InputError(
            f"{raw_name!r} cannot name a defect. Use up to 30 ASCII letters, such as common_scab or sprouted."
        )
    return name


def get_inspector_spec(model: Model) -> InspectorSpec:
    """Raises InputError if `model` has no inspector."""
    if model.inspector is None:
        raise InputError(f"The model {model.name} has no inspector, so it cannot be taught. Use a model that has one.")
    return model.inspector.spec


def collect_video_examples(
    video: Video, site: Site, model: Model, example_set: ExampleSet, report_progress: Callable[[float], None]
) -> None:
    """Add the tubers in `video` to `example_set` until it is full. `report_progress` gets the fraction processed."""
    spec = get_inspector_spec(model)
    sorter = Sorter(site.model_copy(update={"recipe": None}), model)
    for frame_index, frame in enumerate(video.iter_frames()):
        example_set.add_examples(sorter.process_frame(frame.image, frame.exposed_at_s, frame.encoder_count), spec)
        report_progress(frame_index / video.estimated_frame_count)
        if example_set.is_full:
            return
    if video.error_message:
        raise InputError(video.error_message)
    example_set.add_examples(sorter.finalize_remaining_tracks(), spec)
