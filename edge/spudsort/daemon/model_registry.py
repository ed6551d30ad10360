"""The models that a sorter can select: the built-in ones, and those installed in its state directory."""

import itertools
import os
import re
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from spudsort.daemon.model_validation import run_self_test
from spudsort.daemon.operator_settings import OperatorSettings
from spudsort.errors import InputError
from spudsort.files import chown_to_directory_owner, translate_write_errors
from spudsort.inference.model import Model, instantiate_model
from spudsort.inference.model_files import (
    ModelBundle,
    list_builtin_models,
    read_manifest,
    read_model_bundle,
    write_model_bundle,
)
from spudsort.state_directory import MODELS_DIRECTORY_NAME, list_installed_models

SITE_MODEL_NAME = "site"  # an alias for the model that the site file names, or else the built-in default
MAX_NAME_LENGTH = 60


def normalize_model_name(requested_name: str) -> str:
    """Return `requested_name` as a lower-case name that is valid for a directory."""
    return "-".join(re.findall(r"\w+(?:\.\w+)*", requested_name.casefold()))[:MAX_NAME_LENGTH]


class ModelRegistry:
    """Lists, loads, installs and removes models. An installed model is never overwritten."""

    def __init__(self, state_directory: Path, thread_count: int = 1) -> None:
        self._state_directory = state_directory
        self._models_directory = state_directory / MODELS_DIRECTORY_NAME
        self._thread_count = thread_count

    def list_model_directories(self) -> dict[str, Path]:
        return {
            directory.name: directory
            for directory in (*list_builtin_models(), *list_installed_models(self._state_directory))
        }

    def resolve_model_name(self, requested_name: str) -> str | None:
        """Return the name as `OperatorSettings` stores it, which is None for the site's model."""
        name = normalize_model_name(requested_name)
        known_names = (SITE_MODEL_NAME, *self.list_model_directories())
        if name not in known_names:
            raise InputError(f"There is no model called {requested_name!r}. Use one of: {', '.join(known_names)}.")
        return None if name == SITE_MODEL_NAME else name

    def load_model(self, name: str) -> Model:
        """Load the model `name`, verify its checksums and run its self-test."""
        directory = self.list_model_directories().get(name, self._models_directory / name)
        model = instantiate_model(read_model_bundle(directory), self._thread_count)
        run_self_test(model)
        return model

    def generate_unique_name(self, stem: str) -> str:
        """Return an unused name made of `stem`, today's date and, if needed, a numeric suffix."""
        stem = f"{normalize_model_name(stem)[: MAX_NAME_LENGTH - 15] or 'taught'}-{time.strftime('%Y-%m-%d')}"
        candidates = (stem if index == 1 else f"{stem}-{index}" for index in itertools.count(1))
        return next(name for name in candidates if name not in self.list_model_directories())

    def install_model(self, bundle: ModelBundle, requested_name: str) -> str:
        """Self-test `bundle`, write only the files that its manifest lists, and return the normalized name."""
        name = normalize_model_name(requested_name)
        if name in ("", SITE_MODEL_NAME, *self.list_model_directories()):
            raise InputError(
                f"A model cannot be installed as {requested_name!r}, as that name is in use or empty. Give --name."
            )
        run_self_test(instantiate_model(bundle))
        write_model_bundle(bundle, directory := self._models_directory / name)
        with translate_write_errors(directory):
            for path in (self._models_directory, directory, *directory.iterdir()):
                chown_to_directory_owner(path, self._state_directory)
        return name

    def remove_model(self, name: str) -> None:
        if self.list_model_directories()[name].parent != self._models_directory:
            raise InputError(f"The model {name} is built in, and cannot be removed.")
        with translate_write_errors(directory := self._models_directory / name):
            shutil.rmtree(directory.rename(directory.with_name(f".{name}.{os.getpid()}.old")))

    def describe_models(self, operator_settings: OperatorSettings) -> list[dict[str, Any]]:
        """Return one row for each model, with the keys of `spudsort models list --json`."""
        rows = []
        for name, directory in ((None, None), *self.list_model_directories().items()):
            description = "as the site file says" if directory is None else "damaged"
            accuracy = None
            with suppress(InputError):
                if manifest := directory and read_manifest(directory):
                    description = f"{manifest.detector.network}{', taught' * bool(manifest.taught)}"
                    accuracy = manifest.taught and manifest.taught.accuracy
            varieties = {
                variety: profile.recipe
                for variety, profile in operator_settings.varieties.items()
                if profile.model == name
            }
            rows.append(
                {
                    "name": name or SITE_MODEL_NAME,
                    "chosen": name == operator_settings.active_profile.model,
                    "default": name == operator_settings.default.model,
                    "about": description,
                    "varieties": varieties,
                    "taught": accuracy,
                }
            )
        return rows
