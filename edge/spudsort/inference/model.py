"""A loaded model: a detector, with an optional inspector and an optional taught head."""

from dataclasses import dataclass
from pathlib import Path

import cv2

from spudsort.config.site import Site
from spudsort.errors import InputError
from spudsort.inference.detector import Detector, LiteRtDetector
from spudsort.inference.inspector import Inspector, LiteRtInspector
from spudsort.inference.model_files import INVALID_MODEL_REMEDY, ModelBundle, read_model_bundle
from spudsort.inference.taught_head import TaughtHead
from spudsort.labels import NORMAL, OVERSIZE, UNDERSIZE, UNINSPECTED, UNNAMED, get_defect_grade


@dataclass(frozen=True, slots=True)
class Model:
    detector: Detector
    inspector: Inspector | None = None
    name: str = ""
    taught_head: TaughtHead | None = None
    taught_defects: tuple[str, ...] = ()  # the named defect classes that `taught_head` was trained on
    bundle: ModelBundle | None = None  # the files that the model was loaded from

    @property
    def defects(self) -> tuple[str, ...]:
        """The defect names that a recipe may use with this model."""
        if self.inspector:
            unnamed = (UNNAMED,) if self.taught_head else ()
            return tuple(dict.fromkeys((*self.inspector.spec.defects, *self.taught_defects, *unnamed)))
        return tuple(name for name in self.detector.spec.classes if name != NORMAL)

    @property
    def network_specs(self) -> tuple[object, ...]:
        """The detector's and the inspector's specs. Models with equal specs have the same inference time."""
        return self.detector.spec, self.inspector and self.inspector.spec

    @property
    def grades(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((NORMAL, *map(get_defect_grade, self.defects), UNDERSIZE, OVERSIZE, UNINSPECTED)))


def load_model(directory: Path | None = None, thread_count: int = 1) -> Model:
    """Load the model in `directory`, which may be a built-in model's name. None selects the default model."""
    return instantiate_model(read_model_bundle(directory), thread_count)


def instantiate_model(bundle: ModelBundle, thread_count: int = 1) -> Model:
    """Create the interpreters for `bundle`, with `thread_count` threads for the detector."""
    directory = bundle.path.parent
    if NORMAL not in bundle.spec.classes:
        raise InputError(
            f"{directory}: has no class named {NORMAL!r}, so every tuber would be rejected. Train it with that class."
        )
    inspector = None
    taught_head = None
    taught_defects = bundle.taught_head[0].defects if bundle.taught_head else ()
    if bundle.inspector:
        inspector_spec, flatbuffer = bundle.inspector
        try:
            inspector = LiteRtInspector(inspector_spec, flatbuffer)
        except ValueError as error:
            path = directory / inspector_spec.file
            raise InputError(
                f"{path}: is not the inspector of its manifest ({error}). {INVALID_MODEL_REMEDY}"
            ) from error
        if bundle.taught_head:
            head_spec, npz_content = bundle.taught_head
            try:
                taught_head = TaughtHead.from_npz(npz_content, inspector_spec, len(taught_defects))
            except ValueError as error:
                path = directory / head_spec.file
                raise InputError(
                    f"{path}: is not the taught head of its manifest ({error}). Teach the model again."
                ) from error
    return Model(
        detector=LiteRtDetector(bundle, thread_count=thread_count),
        inspector=inspector,
        name=directory.resolve().name,
        taught_head=taught_head,
        taught_defects=taught_defects,
        bundle=bundle,
    )


def load_site_model(site: Site, model_directory: Path | None, thread_count: int) -> Model:
    """Load `model_directory`, or `site.models` if that is None. `thread_count` also applies to OpenCV."""
    cv2.setNumThreads(thread_count)
    return load_model(model_directory or site.models, thread_count)
