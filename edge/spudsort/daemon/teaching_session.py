"""Teach the running sorter. The sorter is paused throughout, so no valve opens, and it stays paused afterwards."""

import base64
import logging
import threading
from typing import Any

from spudsort.daemon.model_switcher import ModelSwitcher
from spudsort.daemon.settings_store import SettingsStore
from spudsort.errors import InputError
from spudsort.media.images import encode_jpeg
from spudsort.sorting.sorter import FrameResult
from spudsort.teaching.cross_validation import TeachingResult, train_and_cross_validate
from spudsort.teaching.examples import MAX_CLASS_COUNT, ExampleSet, get_inspector_spec, normalize_class_name
from spudsort.teaching.from_videos import build_taught_bundle

PAUSE_LOCK_MESSAGE = (
    "A teaching session is active. Finish or cancel it first, on the page or with: spudsort-calibrate teach --cancel"
)
MAX_DISPLAYED_MISLABELS = 12

log = logging.getLogger(__name__)


class TeachingSession:
    """`collect_examples` runs on the sorting thread. Any other thread may call the remaining methods."""

    def __init__(self, store: SettingsStore, switcher: ModelSwitcher) -> None:
        self._store = store
        self._switcher = switcher
        self._lock = threading.RLock()
        self._reset_state(None)

    def _reset_state(self, example_sets: dict[str, ExampleSet] | None) -> None:
        """Store `example_sets`, and discard the selected class and all training state. None ends the session."""
        self._selected_set: ExampleSet | None = None
        self._example_sets = example_sets
        self._training_thread: threading.Thread | None = None
        self._training_result: TeachingResult | None = None
        self._error_message: str | None = None
        self._suspected_mislabels: list[dict[str, Any]] = []

    @property
    def is_active(self) -> bool:
        return self._example_sets is not None

    def collect_examples(self, result: FrameResult) -> bool:
        """Add the tubers of `result` to the selected class. Returns True during a session, as they belong to no lot."""
        if (example_set := self._selected_set) is not None:
            example_set.add_examples(result, get_inspector_spec(self._store.model))
        return self.is_active

    def get_status(self) -> dict[str, Any]:
        example_sets = self._example_sets
        selected_set = self._selected_set
        training_result = self._training_result
        stage = (
            "learning"
            if self._training_thread
            else "learnt"
            if training_result
            else "idle"
            if example_sets is None
            else "crates"
        )
        result_dict = None
        if training_result:
            mislabel_count = len(training_result.suspected_mislabels)
            result_dict = training_result.to_dict() | {"doubts": self._suspected_mislabels, "doubted": mislabel_count}
        return {
            "stage": stage,
            "crates": {name: len(example_set.examples) for name, example_set in (example_sets or {}).items()},
            "filling": selected_set and selected_set.name,
            "refusal": self._error_message,
            "lesson": result_dict,
        }

    def start_session(self) -> None:
        with self._lock:
            if self.is_active:
                raise InputError(PAUSE_LOCK_MESSAGE)
            get_inspector_spec(self._store.model)
            self._store.lock_pause(PAUSE_LOCK_MESSAGE)
            self._reset_state({})

    def select_class(self, name: str | None) -> None:
        """Collect the following tubers as examples of the class `name`. None stops the collection."""
        with self._lock:
            example_sets = self._require_example_sets()
            if name is not None:
                name = normalize_class_name(name)
                if (
                    len(example_sets := example_sets | {name: example_sets.get(name) or ExampleSet(name)})
                    > MAX_CLASS_COUNT
                ):
                    raise InputError(f"A teaching session can have at most {MAX_CLASS_COUNT} classes.")
            self._reset_state(example_sets)
            self._selected_set = None if name is None else example_sets[name]

    def clear_class(self, name: str) -> None:
        with self._lock:
            self._reset_state(
                {
                    other_name: example_set
                    for other_name, example_set in self._require_example_sets().items()
                    if other_name != name
                }
            )

    def start_training(self, loss_pct: float | None) -> None:
        """Train on a background thread. `get_status` reports the result.

        `loss_pct` is passed to `train_and_cross_validate`.
        """
        with self._lock:
            self._reset_state(example_sets := self._require_example_sets())
            self._training_thread = threading.Thread(
                target=self._run_training, args=(example_sets, loss_pct), name="training", daemon=True
            )
            self._training_thread.start()

    def accept_model(self, variety: str) -> dict[str, Any]:
        """Install the taught model for lots of `variety`, with the active recipe, or as the default if it is empty."""
        with self._lock:
            if not (self._training_result and self._training_result.is_improvement):
                raise InputError("Training has not produced a better model.")
            registry = self._switcher.registry
            name = registry.install_model(
                build_taught_bundle(self._store.model, self._training_result), registry.generate_unique_name(variety)
            )
            self.cancel_session()
            self._switcher.use_taught_model(name, variety)
            return {"model": name}

    def cancel_session(self) -> None:
        with self._lock:
            self._reset_state(None)
            self._store.pause_flag.unlock_pause()

    def _require_example_sets(self) -> dict[str, ExampleSet]:
        """Return the example sets. Raises `InputError` outside a session and during training."""
        if self._example_sets is None or self._training_thread:
            raise InputError(
                "Training is in progress. Wait for it to finish."
                if self._training_thread
                else "No teaching session is active."
            )
        return self._example_sets

    def _run_training(self, example_sets: dict[str, ExampleSet], loss_pct: float | None) -> None:
        training_result = None
        error_message = "Training failed. See: journalctl -u spudsort"
        try:
            non_empty_sets = [example_set for example_set in example_sets.values() if example_set.examples]
            training_result = train_and_cross_validate(non_empty_sets, self._store.model.taught_head, loss_pct)
            error_message = ""
        except InputError as error:
            error_message = str(error)
        except Exception:  # reported through `error_message`, and not as a fault, since the active model is unaffected
            log.exception("Training failed")
        finally:
            with self._lock:
                if self._training_thread is threading.current_thread():  # false if the session was cancelled
                    self._suspected_mislabels = [
                        mislabel.to_dict()
                        | {"picture": base64.b64encode(encode_jpeg(mislabel.example.thumbnail)).decode()}
                        for mislabel in (
                            training_result.suspected_mislabels[:MAX_DISPLAYED_MISLABELS] if training_result else ()
                        )
                    ]
                    self._training_result = training_result
                    self._error_message = error_message or None
                    self._training_thread = None
