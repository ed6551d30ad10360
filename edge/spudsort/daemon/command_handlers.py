"""The command table. The web server exposes each command as `POST /api/NAME`, and the control socket as `NAME`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic

from spudsort.daemon import request_models
from spudsort.daemon.model_switcher import ModelSwitcher
from spudsort.daemon.settings_store import SettingsStore
from spudsort.daemon.teaching_session import TeachingSession

Response = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Command(Generic[request_models.RequestT]):
    """A handler, and the model that its JSON request is validated against."""

    request_model: type[request_models.RequestT]
    handler: Callable[[request_models.RequestT], Response | None]

    def __call__(self, request_json: bytes) -> Response:
        """Raise `InvalidRequestError` if `request_json` is malformed, and `InputError` if the handler rejects it."""
        return self.handler(request_models.parse_request(self.request_model, request_json)) or {}


CommandTable = Mapping[str, Callable[[bytes], Response]]


def build_model_commands(switcher: ModelSwitcher) -> CommandTable:
    """Return the model commands, which also work while no daemon runs."""
    return {
        "use-model": Command(request_models.ModelRequest, lambda request: switcher.use_model(request.name)),
        "roll-back": Command(request_models.RollbackRequest, lambda request: switcher.roll_back(request.variety)),
        "remove-model": Command(request_models.ModelRequest, lambda request: switcher.remove_model(request.name)),
        "pair-variety": Command(
            request_models.VarietyProfileRequest,
            lambda request: switcher.set_variety_profile(request.variety, request.model, request.recipe),
        ),
        "forget-variety": Command(
            request_models.VarietyRequest, lambda request: switcher.remove_variety_profile(request.variety)
        ),
    }


def build_command_handlers(
    *,
    store: SettingsStore,
    switcher: ModelSwitcher,
    teaching_session: TeachingSession,
    get_status: Callable[[], Response],
    wait_for_status: Callable[[], Response],
    reset_guard: Callable[[], None],
) -> CommandTable:
    """Return the full command table.

    `wait_for_status` returns the status once the main loop has applied the changes made before the call.
    """

    def handle_pause(*, is_paused: bool) -> Response:
        store.set_paused(is_paused)
        return wait_for_status()

    def handle_reset(_request: request_models.RequestModel) -> Response:
        reset_guard()
        return wait_for_status()

    return {
        "status": Command(request_models.RequestModel, lambda _: get_status()),
        "pause": Command(request_models.PauseRequest, lambda request: handle_pause(is_paused=request.paused)),
        "resume": Command(request_models.RequestModel, lambda _: handle_pause(is_paused=False)),
        "reset": Command(request_models.RequestModel, handle_reset),
        "start-lot": Command(
            request_models.StartLotRequest,
            lambda request: switcher.start_lot(request.name, request.grower, request.variety),
        ),
        "end-lot": Command(request_models.EndLotRequest, lambda request: switcher.end_lot(request.key)),
        "recipe": Command(request_models.RecipeRequest, lambda request: switcher.select_recipe(request.name)),
        "sensitivity": Command(
            request_models.SensitivityRequest,
            lambda request: store.set_sensitivity(request.recipe, request.defect, request.value),
        ),
        "valve": Command(
            request_models.ValveRequest, lambda request: store.mark_valve(request.pin, is_dead=request.dead)
        ),
        **build_model_commands(switcher),
        "teach-begin": Command(request_models.RequestModel, lambda _: teaching_session.start_session()),
        "teach-fill": Command(
            request_models.SelectClassRequest, lambda request: teaching_session.select_class(request.name)
        ),
        "teach-empty": Command(
            request_models.ClearClassRequest, lambda request: teaching_session.clear_class(request.name)
        ),
        "teach-learn": Command(
            request_models.TrainingRequest, lambda request: teaching_session.start_training(request.loss_pct)
        ),
        "teach-accept": Command(
            request_models.VarietyRequest, lambda request: teaching_session.accept_model(request.variety)
        ),
        "teach-cancel": Command(request_models.RequestModel, lambda _: teaching_session.cancel_session()),
        "teach-standing": Command(request_models.RequestModel, lambda _: teaching_session.get_status()),
    }
