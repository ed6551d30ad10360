"""Read and write `choices.json`, and migrate its version 1 format, which had no `format` key."""

import itertools
import json
from pathlib import Path

from pydantic import Field, ValidationError

from spudsort.daemon.operator_settings import (
    FrozenModel,
    GradingProfile,
    ModelHistoryEntry,
    ModelName,
    OperatorSettings,
    Sensitivity,
)
from spudsort.errors import InputError
from spudsort.files import read_text, write_file_atomically
from spudsort.records.value_types import Lot

MAX_FILE_BYTES = 1_000_000


class SnapshotV1(FrozenModel):
    """The active model and the variety table before a switch, whether the operator or a lot caused it."""

    model: ModelName
    varieties: dict[str, GradingProfile]


class OperatorSettingsV1(FrozenModel):
    paused: bool = False
    lot: Lot | None = None
    recipe: str | None = None  # the active recipe
    sensitivities: dict[str, dict[str, Sensitivity]] = Field(default_factory=dict)
    dead_pins: frozenset[int] = frozenset()
    model: ModelName = None  # the active model
    snapshots: tuple[SnapshotV1, ...] = Field((), alias="earlier")  # oldest first
    varieties: dict[str, GradingProfile] = Field(default_factory=dict)
    default: GradingProfile | None = Field(None, alias="usual")  # set only while a variety's profile was active


def load_operator_settings(path: Path) -> OperatorSettings:
    """Return the defaults if `path` does not exist. Never writes. Raises `InputError` if the file is corrupt."""
    if not path.exists():
        return OperatorSettings()
    text = read_text(path, MAX_FILE_BYTES)
    try:
        if "format" in json.loads(text):
            return OperatorSettings.model_validate_json(text)
        return _migrate_v1(OperatorSettingsV1.model_validate_json(text))
    except ValidationError as error:
        first_error = error.errors()[0]
        key_path = ".".join(map(str, first_error["loc"])) or "top level"
        raise InputError(f"{path}: is corrupt ({key_path}: {first_error['msg']}).") from error
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path}: is corrupt (it is not a JSON object).") from error


def save_operator_settings(path: Path, settings: OperatorSettings) -> None:
    write_file_atomically(path, settings.model_dump_json(indent=2) + "\n", mode=0o640, inherit_owner=True)


def _migrate_v1(old_settings: OperatorSettingsV1) -> OperatorSettings:
    """Preserve the open lot's model and recipe. The history gets the explicit changes, but not the switches by lot."""
    active_profile = GradingProfile(model=old_settings.model, recipe=old_settings.recipe)
    settings = OperatorSettings(
        paused=old_settings.paused,
        lot=old_settings.lot,
        sensitivities=old_settings.sensitivities,
        dead_pins=old_settings.dead_pins,
        default=old_settings.default or active_profile,
        varieties=old_settings.varieties,
    ).copy_with_lot_profile(active_profile)

    snapshots = [*old_settings.snapshots, SnapshotV1(model=settings.default.model, varieties=old_settings.varieties)]
    default_models: list[str | None] = []
    for old_snapshot, new_snapshot in itertools.pairwise(snapshots):
        if _is_default_model(old_snapshot):
            default_models.append(old_snapshot.model)
        for variety in sorted(old_snapshot.varieties.keys() | new_snapshot.varieties.keys()):
            if (previous_profile := old_snapshot.varieties.get(variety)) != new_snapshot.varieties.get(variety):
                settings = settings.copy_with_history_entry(
                    ModelHistoryEntry(variety=variety, previous=previous_profile)
                )
        if (
            default_models
            and default_models[-1] != new_snapshot.model
            and (new_snapshot is snapshots[-1] or _is_default_model(new_snapshot))
        ):
            entry = ModelHistoryEntry(variety=None, previous=GradingProfile(model=default_models[-1]))
            settings = settings.copy_with_history_entry(entry)
    return settings


def _is_default_model(snapshot: SnapshotV1) -> bool:
    """A model that a variety selected is assumed to have been active for that variety's lot."""
    return snapshot.model is None or all(profile.model != snapshot.model for profile in snapshot.varieties.values())
