"""Labelled examples as arrays. A tuber's inspections stay grouped, and its duplicates have a total weight of 1."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from spudsort.arrays import Array
from spudsort.inference.taught_head import InspectionFeatures

FOLD_COUNT = 5


@dataclass(frozen=True, slots=True, eq=False)
class TrainingSet:
    """`inspections` and `example_indices` have one row per inspection, and the other arrays one per example.

    An example is one pass of a tuber under the camera.
    """

    inspections: InspectionFeatures
    example_indices: Array  # in ascending order
    is_rotating: Array
    is_reject: Array
    defect_labels: Array  # one boolean column per named defect
    tuber_ids: Array  # equal for duplicates

    @classmethod
    def from_examples(
        cls,
        inspections: Sequence[InspectionFeatures],
        is_rotating: Array,
        is_reject: Array,
        defect_labels: Array,
        tuber_ids: Array,
    ) -> "TrainingSet":
        """Build a training set from arguments that each have one item per example."""
        columns = zip(*((rows.features, rows.defect_margins, rows.log_odds) for rows in inspections), strict=True)
        return cls(
            inspections=InspectionFeatures(*map(np.concatenate, columns)),
            example_indices=np.repeat(np.arange(len(inspections)), [len(rows.defect_margins) for rows in inspections]),
            is_rotating=is_rotating,
            is_reject=is_reject,
            defect_labels=defect_labels,
            tuber_ids=tuber_ids,
        )

    def __getitem__(self, example_mask: Array) -> "TrainingSet":
        inspection_mask = example_mask[self.example_indices]
        return TrainingSet(
            inspections=self.inspections[inspection_mask],
            example_indices=(np.cumsum(example_mask) - 1)[self.example_indices[inspection_mask]],
            is_rotating=self.is_rotating[example_mask],
            is_reject=self.is_reject[example_mask],
            defect_labels=self.defect_labels[example_mask],
            tuber_ids=self.tuber_ids[example_mask],
        )

    @property
    def weights(self) -> Array:
        """The weight of each example: the reciprocal of its tuber's number of examples with the same `is_reject`."""
        _, group_indices, group_sizes = np.unique(
            2 * self.tuber_ids + self.is_reject, return_inverse=True, return_counts=True
        )
        return 1 / group_sizes[group_indices]

    def compute_pooling_weights(self, defect_margins: Array) -> Array:
        """Return each inspection's weight within its example.

        The weights are uniform for a still tuber. For a rotating one, the highest of `defect_margins` has weight 1.
        """
        is_maximum = np.zeros(len(self.example_indices), bool)
        is_maximum[np.lexsort((-defect_margins, self.example_indices))[self._first_inspection_indices]] = True
        uniform_weights = 1 / np.bincount(self.example_indices)[self.example_indices]
        return np.where(self.is_rotating[self.example_indices], is_maximum, uniform_weights)

    def pool_inspections(self, values: Array, defect_margins: Array | None = None) -> Array:
        """Reduce `values` from one row per inspection to one per example. `defect_margins` defaults to `values`."""
        pooling_weights = self.compute_pooling_weights(values if defect_margins is None else defect_margins)
        return np.add.reduceat((values.T * pooling_weights).T, self._first_inspection_indices)

    def iter_folds(self) -> Iterator[Array]:
        """Return a mask of the held-out examples for each fold. Folds are stratified by class and grouped by tuber."""
        _, first_indices, tuber_indices = np.unique(self.tuber_ids, return_index=True, return_inverse=True)
        order = np.lexsort(
            (np.arange(len(first_indices)), *self.defect_labels[first_indices].T, self.is_reject[first_indices])
        )
        fold_indices = np.argsort(order)[tuber_indices] % FOLD_COUNT
        return (fold_indices == fold_index for fold_index in np.unique(fold_indices))

    @property
    def _first_inspection_indices(self) -> Array:
        return np.searchsorted(self.example_indices, np.arange(len(self.is_reject)))
