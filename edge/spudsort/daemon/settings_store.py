"""Serialize the operator's changes from any thread, save them, and publish them to the sorting thread."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from spudsort.daemon.operator_settings import GradingProfile, OperatorSettings
from spudsort.daemon.operator_settings_file import load_operator_settings, save_operator_settings
from spudsort.daemon.pause_flag import PauseFlag
from spudsort.daemon.settings_resolver import ActiveSettings, SettingsResolver
from spudsort.errors import InputError
from spudsort.files import rename_with_timestamp
from spudsort.inference.model import Model
from spudsort.records.recorder import Recorder
from spudsort.state_directory import SETTINGS_FILE_NAME

APPLY_TIMEOUT_S = 1.0  # the maximum wait for the sorting thread, which may be stalled

log = logging.getLogger(__name__)


class SettingsStore:
    """A rejected change raises `InputError`, and leaves the settings as they were."""

    def __init__(self, state_directory: Path, resolver: SettingsResolver, recorder: Recorder | None) -> None:
        """`recorder` is None when no daemon runs, and there is then no sorting thread to wait for."""
        self._path = state_directory / SETTINGS_FILE_NAME
        self._resolver = resolver
        self._recorder = recorder
        self._update_lock = threading.RLock()
        self._applied_condition = threading.Condition()
        self._applied_settings: ActiveSettings | None = None
        self.save_error: str | None = None
        self.settings, self._startup_error = self._load_initial_settings()
        self.pause_flag = PauseFlag(is_paused=self.settings.operator_settings.paused)

    @property
    def model(self) -> Model:
        return self.settings.prepared_model.model

    @property
    def notices(self) -> list[str]:
        notices = [notice for notice in (self._startup_error, self.save_error) if notice]
        operator_settings = self.settings.operator_settings
        if operator_settings.lot and (similar_variety := operator_settings.find_similar_variety()):
            notices.append(
                f"The variety {operator_settings.lot.variety!r} has no model, so this lot uses the default. "
                f"If you meant {similar_variety!r}, end the lot and start it with that name."
            )
        return notices

    def apply_pending_settings(self, apply_settings: Callable[[ActiveSettings], None]) -> None:
        """Call `apply_settings` if the settings have changed. Runs on the sorting thread, and does no disk I/O."""
        if (settings := self.settings) is not self._applied_settings:
            apply_settings(settings)
            with self._applied_condition:
                self._applied_settings = settings
                self._applied_condition.notify_all()

    def update_settings(self, transform: Callable[[ActiveSettings], ActiveSettings], event: str | None) -> None:
        """Publish and save the result of `transform`, and record `event` in the lot that is open afterwards."""
        with self._update_lock:
            settings = transform(self.settings)
            if self._recorder and self.settings.operator_settings.lot and not settings.operator_settings.lot:
                self._recorder.add_change("Lot ended")  # now, while that lot is still open
            self.settings = settings
            self._save_settings()
            if self._recorder is None:
                return
            with self._applied_condition:
                self._applied_condition.wait_for(lambda: self._applied_settings is settings, APPLY_TIMEOUT_S)
            if event:
                log.info("%s", event)
                self._recorder.add_change(event)
            self._recorder.flush()

    def set_paused(self, is_paused: bool) -> None:
        """Change the flag at once, and only then wait for the lock and the disk."""
        if self.pause_flag.set_paused(is_paused=is_paused):
            self._record_pause(is_paused=is_paused)

    def lock_pause(self, reason: str) -> None:
        """Pause, and reject a resume or a model switch with `reason` until `pause_flag.unlock_pause` is called."""
        if self.pause_flag.lock_pause(reason):
            self._record_pause(is_paused=True)

    def set_sensitivity(self, recipe: str, defect: str, value: float) -> None:
        """Set the sensitivity to `defect`. `recipe` names the recipe shown to the operator, which must be active."""
        with self._update_lock:
            current_settings = self.settings
            if recipe != (active_recipe := current_settings.grading_config.recipe):
                raise InputError(f"The active recipe has changed to {active_recipe}. Check its sensitivities.")
            updated_settings = current_settings.copy_with_sensitivity(defect, value)
            event = (
                f"Sensitivity to {defect} moved from {current_settings.recipe.get_sensitivity(defect):g} to {value:g}"
            )
            self.update_settings(lambda _: updated_settings, event)

    def mark_valve(self, pin: int, *, is_dead: bool) -> None:
        if pin not in self._resolver.valve_pins:
            raise InputError(f"No valve is on pin {pin}.")
        with self._update_lock:
            dead_pins = self.settings.operator_settings.dead_pins
            event = f"Valve on pin {pin} marked {'dead' if is_dead else 'working'}"
            self._update_fields(event, dead_pins=dead_pins | {pin} if is_dead else dead_pins - {pin})

    def retry_save(self) -> None:
        with self._update_lock:
            if self.save_error:
                self._save_settings()

    def _record_pause(self, *, is_paused: bool) -> None:
        with self._update_lock:
            # The flag is read again, since a later request may have taken the lock first.
            self._update_fields("Paused" if is_paused else "Resumed", paused=self.pause_flag.is_paused)
            self._startup_error = None

    def _update_fields(self, event: str, **changes: object) -> None:
        self.update_settings(
            lambda current_settings: current_settings.copy_with_operator_settings(
                current_settings.operator_settings.copy_with(**changes)
            ),
            event,
        )

    def _save_settings(self) -> None:
        try:
            save_operator_settings(self._path, self.settings.operator_settings)
            self.save_error = None
        except OSError as error:
            self.save_error = f"Changes are active but cannot be saved ({error.strerror}). A restart loses them."

    def _load_initial_settings(self) -> tuple[ActiveSettings, str | None]:
        """Return the settings and an error message.

        An unusable model or recipe is replaced with the site's. After any error, the sorter starts paused.
        """
        errors: list[InputError] = []
        try:
            operator_settings = load_operator_settings(self._path)
        except InputError as error:
            errors.append(error)
            operator_settings = OperatorSettings(paused=True)
            with suppress(OSError):
                rename_with_timestamp(self._path, "damaged")
                save_operator_settings(self._path, operator_settings)
        operator_settings = operator_settings.copy_with(
            dead_pins=operator_settings.dead_pins & self._resolver.valve_pins
        )

        try:
            prepared_model = self._resolver.load_model(operator_settings.active_profile.model)
        except InputError as error:
            errors.append(error)
            prepared_model = self._resolver.site_model
            operator_settings = operator_settings.copy_with_active_profile(
                GradingProfile(recipe=operator_settings.active_profile.recipe)
            )
        try:
            settings = self._resolver.resolve_settings(operator_settings, prepared_model)
        except InputError as error:
            errors.append(error)
            operator_settings = operator_settings.copy_with_active_profile(
                GradingProfile(model=operator_settings.active_profile.model)
            )
            try:
                settings = self._resolver.resolve_settings(operator_settings, prepared_model)
            except InputError:  # the site's recipe names a defect that this model lacks
                operator_settings = operator_settings.copy_with_active_profile(GradingProfile())
                settings = self._resolver.resolve_settings(operator_settings, self._resolver.site_model)

        if not errors:
            return settings, None
        message = f"{errors[0]} Check the lot, model, recipe and valves, then resume."
        log.error("Starting paused. %s", message)
        return settings.copy_with_operator_settings(operator_settings.copy_with(paused=True)), message
