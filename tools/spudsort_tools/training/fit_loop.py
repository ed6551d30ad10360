"""Fit a Keras model within a time or step budget, so that the learning rate schedule completes on any hardware."""

import itertools
import math
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import keras

WARM_UP_FRACTION = 0.04


@dataclass(frozen=True, slots=True)
class TrainingProgress:
    """The progress through the budget. `loss` is the mean over the last report interval."""

    step_count: int
    completed_fraction: float
    loss: float
    elapsed_s: float = 0

    @property
    def remaining_s(self) -> float:
        if not self.completed_fraction:
            return math.nan
        return self.elapsed_s * (1 - self.completed_fraction) / self.completed_fraction


def fit_model(
    model: keras.Model,
    batches: Iterator[Any],
    *,
    max_minutes: float,
    peak_learning_rate: float,
    report_interval_steps: int,
    report_progress: Callable[[TrainingProgress], None],
    max_steps: int | None = None,
    initial_progress: TrainingProgress | None = None,
) -> TrainingProgress:
    """Train the compiled `model` on `batches` until `max_minutes` or `max_steps` is reached. Return the final progress.

    The learning rate warms up to `peak_learning_rate`, then follows a cosine decay to 0. It is updated, and
    `report_progress` is called, every `report_interval_steps`. `initial_progress` resumes an interrupted run.
    """
    progress = initial_progress or TrainingProgress(step_count=0, completed_fraction=0, loss=math.nan)
    started_at_s = None
    prefetched_batches = _prefetch_batches(batches)
    while progress.completed_fraction < 1:
        warm_up_factor = min(1, 0.1 + progress.completed_fraction / WARM_UP_FRACTION)
        schedule_factor = warm_up_factor * (1 + math.cos(math.pi * progress.completed_fraction)) / 2
        model.optimizer.learning_rate.assign(peak_learning_rate * schedule_factor)
        remaining_steps = max_steps - progress.step_count if max_steps else report_interval_steps
        losses = []
        for batch in itertools.islice(prefetched_batches, min(report_interval_steps, remaining_steps)):
            losses.append(model.train_on_batch(*keras.utils.unpack_x_y_sample_weight(batch), return_dict=True)["loss"])
            # The clock starts after the first step, whose time is mostly compilation.
            started_at_s = started_at_s or time.monotonic() - progress.elapsed_s
        step_count = progress.step_count + len(losses)
        elapsed_s = time.monotonic() - (started_at_s or 0)
        progress = TrainingProgress(
            step_count=step_count,
            completed_fraction=min(max(elapsed_s / (60 * max_minutes), step_count / max_steps if max_steps else 0), 1),
            loss=fmean(losses),
            elapsed_s=elapsed_s,
        )
        report_progress(progress)
    prefetched_batches.close()
    return progress


def _prefetch_batches(batches: Iterator[Any]) -> Generator[Any, None, None]:
    """Load the next batch and copy it to the device on a background thread, while the current batch trains."""

    def fetch_batch() -> Any:
        return keras.tree.map_structure(keras.ops.convert_to_tensor, next(batches))

    with ThreadPoolExecutor(1) as executor:
        pending_batch = executor.submit(fetch_batch)
        while True:
            batch = pending_batch.result()
            pending_batch = executor.submit(fetch_batch)
            yield batch
