"""Save and restore an interrupted run: all model and optimizer variables, and the training state.

The field aliases are the keys stored in checkpoint.npz and weights.json.
"""

import zipfile
from pathlib import Path

import keras
import numpy as np
from pydantic import ConfigDict, Field, JsonValue

from spudsort.config.base import StrictModel
from spudsort.errors import InputError
from spudsort.files import replace_atomically, translate_write_errors


class HistoryEntry(StrictModel):
    """The mean training loss of one report interval."""

    model_config = ConfigDict(populate_by_name=True)

    step_count: int = Field(validation_alias="steps", serialization_alias="steps")
    loss: float
    map50: float | None = None  # None if validation did not run at this step


class TrainingState(StrictModel):
    """A run's progress, and the `settings` that it was started with. Resuming requires the same settings."""

    model_config = ConfigDict(populate_by_name=True)

    settings: dict[str, JsonValue] = Field(validation_alias="order", serialization_alias="order")
    completed_fraction: float = Field(default=0, validation_alias="share_done", serialization_alias="share_done")
    elapsed_s: float = 0
    history: tuple[HistoryEntry, ...] = Field(default=(), validation_alias="marks", serialization_alias="marks")

    @property
    def best_entry(self) -> HistoryEntry | None:
        validated_entries = [entry for entry in self.history if entry.map50 is not None]
        return max(validated_entries, key=lambda entry: (entry.map50, entry.step_count), default=None)


def save_checkpoint(model: keras.Model, state: TrainingState, path: Path) -> None:
    """Write `state` and the variables of the compiled `model` to `path`, atomically."""
    arrays = (variable.numpy() for variable in _list_variables(model))
    with translate_write_errors(path), replace_atomically(path) as temporary_path:
        np.savez(temporary_path, *arrays, state=state.model_dump_json(by_alias=True))


def read_training_state(path: Path) -> TrainingState:
    try:
        with np.load(path) as arrays:
            return TrainingState.model_validate_json(str(arrays["state"]))
    except (OSError, KeyError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path}: is missing or corrupt, so the run cannot be resumed. Start a new run.") from error


def restore_checkpoint(model: keras.Model, path: Path) -> None:
    """Assign the stored variables to `model` and its optimizer. Variables are matched by index, not by name."""
    with np.load(path) as arrays:
        for index, variable in enumerate(_list_variables(model)):
            variable.assign(arrays[f"arr_{index}"])


def _list_variables(model: keras.Model) -> list[keras.Variable]:
    return [*model.weights, *model.optimizer.variables]
