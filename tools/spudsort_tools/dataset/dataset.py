"""A loaded data set: decodable images, with boxes in the pixel coordinates of the upright image."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from spudsort.arrays import Array
from spudsort.errors import InputError

# Images without boxes are suspected to be unlabelled when they reach both thresholds.
MIN_SUSPECT_EMPTY_FRACTION = 0.2
MIN_SUSPECT_EMPTY_COUNT = 3


@dataclass(slots=True)
class Example:
    """One image and its boxes. `rows` is a single array to save memory in large data sets."""

    path: str
    size: tuple[int, int]  # width and height
    rows: Array  # per box: x0, y0, x1, y1, class index, crowd flag
    split: str = ""

    @property
    def boxes(self) -> Array:
        return self.rows[:, :4]

    @property
    def labels(self) -> Array:
        return self.rows[:, 4].astype(int)

    @property
    def crowd_flags(self) -> Array:
        return self.rows[:, 5] > 0


@dataclass(frozen=True, slots=True)
class DataSet:
    path: Path
    format: str
    classes: tuple[str, ...]
    examples: list[Example]
    problems: list[str]

    @property
    def box_counts(self) -> dict[str, int]:
        """The number of boxes by class name, excluding crowd boxes."""
        counts = Counter(label for example in self.examples for label in example.labels[~example.crowd_flags].tolist())
        return {name: counts[index] for index, name in enumerate(self.classes)}

    @property
    def suspected_unlabelled(self) -> list[Example]:
        """The examples without boxes, if there are many. Training on unlabelled images causes missed detections."""
        empty_examples = [example for example in self.examples if not len(example.rows)]
        min_count = max(MIN_SUSPECT_EMPTY_COUNT, MIN_SUSPECT_EMPTY_FRACTION * len(self.examples))
        return empty_examples if len(empty_examples) >= min_count else []

    def get_examples(self, *splits: str) -> list[Example]:
        """Return the examples in `splits`, excluding `suspected_unlabelled`."""
        include_empty = not self.suspected_unlabelled
        return [
            example for example in self.examples if example.split in splits and (len(example.rows) or include_empty)
        ]

    def is_compatible_with(self, classes: Sequence[str]) -> bool:
        """Return whether `classes` contains every class of this data set, ignoring case."""
        return {name.casefold() for name in self.classes} <= {name.casefold() for name in classes}

    def remap_classes(self, classes: Sequence[str]) -> "DataSet":
        """Return a copy whose labels index `classes`. Raises `InputError` if `classes` lacks one of this set's."""
        if not self.is_compatible_with(classes):
            raise InputError(
                f"{self.path}: has the classes {', '.join(self.classes)}, but the model has {', '.join(classes)}. "
                "Rename the classes, or pass the data set that the model was trained on."
            )
        folded_names = [name.casefold() for name in classes]
        new_indices = np.array([folded_names.index(name.casefold()) for name in self.classes])
        examples = [replace(example, rows=example.rows.copy()) for example in self.examples]
        for example in examples:
            example.rows[:, 4] = new_indices[example.labels]
        return replace(self, classes=tuple(classes), examples=examples)
