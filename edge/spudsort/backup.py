"""Save a sorter's configuration, models and records in a zip file, and restore them on a spare card.

Each item is validated separately, at backup and at restore. A corrupt item is reported and skipped.
"""

import shutil
import sqlite3
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from spudsort.config.yaml_loader import YamlDocument
from spudsort.daemon.operator_settings_file import load_operator_settings
from spudsort.errors import InputError
from spudsort.files import (
    chown_to_directory_owner,
    create_temporary_path,
    read_text,
    rename_with_timestamp,
    replace_atomically,
    sync_path,
    translate_write_errors,
)
from spudsort.grading.builtin_recipes import BUILTIN_RECIPES_DIRECTORY
from spudsort.grading.recipe_loader import load_recipe
from spudsort.inference.model_files import BUILTIN_MODELS_DIRECTORY, read_model_bundle
from spudsort.records.database import DATABASE_ERRORS, DATABASE_FILE_SUFFIXES, open_for_reading
from spudsort.records.report_queries import read_lots
from spudsort.site_loader import load_site
from spudsort.state_directory import (
    DATABASE_FILE_NAME,
    SETTINGS_FILE_NAME,
    list_installed_models,
    list_user_recipes,
    lock_path,
    require_readable_directory,
)

# Member names in the archive.
SITE_MEMBER = "site.yaml"
MODEL_MEMBER = "model"
RECIPE_MEMBER = "recipe.yaml"
SKIPPED_LIST_MEMBER = "skipped.txt"
MAX_SKIPPED_LIST_BYTES = 1_000_000
ZIP_ERRORS = (OSError, EOFError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error)


class BackupResult(NamedTuple):
    saved_names: list[str]
    errors: list[str]


class RestoreResult(NamedTuple):
    restored_paths: list[Path]
    errors: list[str]


class _RecipeDefects(BaseModel):
    defects: dict[str, object] = {}


def create_backup(site_file: Path, state_directory: Path, archive: Path) -> BackupResult:
    """Write the valid items to the new file `archive`. Safe while the sorter runs."""
    if archive.exists():
        raise InputError(f"{archive}: exists already. Choose another name.")
    errors: list[str] = []
    files = _collect_site_files(site_file, errors)
    with translate_write_errors(archive), create_temporary_path(archive) as staging_directory:
        staging_directory.mkdir()
        with _collect_error(errors, "the state directory"):
            require_readable_directory(state_directory)
            files |= _collect_state_files(state_directory, errors)
            if (state_directory / DATABASE_FILE_NAME).exists():
                with _collect_error(errors, DATABASE_FILE_NAME):
                    files[DATABASE_FILE_NAME] = _copy_database(state_directory / DATABASE_FILE_NAME, staging_directory)
        if not files:
            raise InputError("\n".join([*errors, f"{archive}: is not written, as there is nothing valid to save."]))
        with (
            replace_atomically(archive) as temporary_path,
            zipfile.ZipFile(temporary_path, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as zip_file,
        ):
            for name, path in files.items():
                zip_file.write(path, name, compresslevel=1)
            if errors:
                zip_file.writestr(SKIPPED_LIST_MEMBER, "\n".join(errors).encode(errors="replace"))
    return BackupResult(list(files), errors)


def restore_backup(archive: Path, site_file: Path, state_directory: Path) -> RestoreResult:
    """Validate every item of `archive`, then install the valid items. A replaced file is renamed with a timestamp."""
    errors: list[str] = []
    with (
        translate_write_errors(state_directory / DATABASE_FILE_NAME),
        lock_path(state_directory),
        create_temporary_path(state_directory / "restore") as staging_directory,
    ):
        staging_directory.mkdir()
        _extract_archive(archive, staging_directory, errors)
        site_moves = _plan_site_moves(staging_directory, site_file, errors)
        state_files = _collect_state_files(staging_directory, errors)
        if (database := staging_directory / DATABASE_FILE_NAME).exists():
            with _collect_error(errors, DATABASE_FILE_NAME):
                _validate_database(database)
                state_files[DATABASE_FILE_NAME] = database
        if (skipped_list := staging_directory / SKIPPED_LIST_MEMBER).exists():
            errors.append(f"When this backup was made:\n{read_text(skipped_list, MAX_SKIPPED_LIST_BYTES)}")

        restored_paths = []
        for source, target in site_moves.items():
            with _collect_error(errors, target.name):
                _install_file(source, target)
                restored_paths.append(target)
        for name, source in state_files.items():
            with _collect_error(errors, name):
                _install_file(source, state_directory / name)
                for path in (Path(name), *Path(name).parents):
                    chown_to_directory_owner(state_directory / path, state_directory)
                restored_paths.append(state_directory / name)
    return RestoreResult(restored_paths, [error.replace(str(staging_directory), str(archive)) for error in errors])


@contextmanager
def _collect_error(errors: list[str], item_name: str) -> Iterator[None]:
    """Append a failure within the block to `errors`, under `item_name`, instead of raising it."""
    try:
        yield
    except (InputError, OSError) as error:
        errors.append(f"Skipped {item_name}: {error}")


def _collect_site_files(site_file: Path, errors: list[str]) -> dict[str, Path]:
    """Return `site_file` and the model and recipe that it names, where valid and not built in, by archive name."""
    files = {}
    with _collect_error(errors, f"{SITE_MEMBER}, and any model and recipe that it names"):
        site = load_site(site_file)
        files[SITE_MEMBER] = site_file
        if site.models and site.models.parent != BUILTIN_MODELS_DIRECTORY:
            with _collect_error(errors, "the site's model"):
                files |= {
                    f"{MODEL_MEMBER}/{name}": site.models / name for name in read_model_bundle(site.models).file_names
                }
        if site.recipe and site.recipe.parent != BUILTIN_RECIPES_DIRECTORY:
            with _collect_error(errors, "the site's recipe"):
                _validate_recipe(site.recipe)
                files[RECIPE_MEMBER] = site.recipe
    return files


def _collect_state_files(directory: Path, errors: list[str]) -> dict[str, Path]:
    """Return the valid operator settings, recipes and model files of the state `directory`, by archive name."""
    paths = []
    for path in directory.glob(SETTINGS_FILE_NAME):
        with _collect_error(errors, SETTINGS_FILE_NAME):
            load_operator_settings(path)
            paths.append(path)
    for path in list_user_recipes(directory):
        with _collect_error(errors, f"recipe {path.name}"):
            _validate_recipe(path)
            paths.append(path)
    for path in list_installed_models(directory):
        with _collect_error(errors, f"model {path.name}"):
            read_model_bundle(path)
            paths += sorted(file for file in path.iterdir() if file.is_file())
    return {str(path.relative_to(directory)): path for path in paths}


def _validate_recipe(path: Path) -> None:
    """Accept any defect and bank name, since those depend on the model and the site that the recipe is used with."""
    load_recipe(path, YamlDocument(path).validate_schema(_RecipeDefects).defects, None)


def _validate_database(path: Path) -> None:
    try:
        with closing(open_for_reading(path)) as database:
            (result,) = database.execute("PRAGMA integrity_check(1)").fetchone()
        if result != "ok":
            raise sqlite3.DatabaseError(result.splitlines()[-1])
    except DATABASE_ERRORS as error:
        raise InputError(f"{path}: fails its integrity check ({error}).") from error
    read_lots(path)


def _copy_database(path: Path, output_directory: Path) -> Path:
    """Return a validated snapshot, in `output_directory`, of the live database at `path`."""
    copy_path = output_directory / path.name
    try:
        with closing(open_for_reading(path)) as source, closing(sqlite3.connect(copy_path)) as destination:
            source.backup(destination)
        _validate_database(copy_path)
    except DATABASE_ERRORS as error:
        raise InputError(f"{path}: cannot be copied ({error}). Check the disks.") from error
    except InputError as error:
        raise InputError(str(error).replace(str(copy_path), str(path))) from error
    return copy_path


def _extract_archive(archive: Path, output_directory: Path, errors: list[str]) -> None:
    """Extract each member that passes its CRC check. Raises `InputError` if `archive` is not a backup."""
    item_names = {SITE_MEMBER, SETTINGS_FILE_NAME, DATABASE_FILE_NAME, SKIPPED_LIST_MEMBER}
    try:
        with zipfile.ZipFile(archive) as zip_file:
            if item_names.isdisjoint(zip_file.namelist()):
                raise zipfile.BadZipFile(f"it contains no {SITE_MEMBER}")
            if sum(member.file_size for member in zip_file.infolist()) > shutil.disk_usage(output_directory).free:
                raise InputError(f"{archive}: exceeds the free space in {output_directory.parent}. Free disk space.")
            for member in zip_file.infolist():
                try:
                    zip_file.extract(member, output_directory)
                except ZIP_ERRORS as error:
                    errors.append(f"Skipped {member.filename}: it cannot be extracted from {archive} ({error}).")
                    # The same sanitization as `extract`, which leaves a partial file.
                    path = output_directory.joinpath(*(part for part in member.filename.split("/") if part != ".."))
                    if path.is_file():
                        path.unlink()
    except ZIP_ERRORS as error:
        raise InputError(f"{archive}: is not a valid backup ({error}). Use a file from spudsort backup.") from error


def _plan_site_moves(staging_directory: Path, site_file: Path, errors: list[str]) -> dict[Path, Path]:
    """Map the extracted site file, model and recipe, where valid, to their destinations.

    Without a valid site file to name their paths, the model and the recipe go beside `site_file`.
    """

    def resolve_destination(path: Path) -> Path:
        if path.parent in (BUILTIN_MODELS_DIRECTORY, BUILTIN_RECIPES_DIRECTORY):  # a site file overrides a built-in
            return site_file.parent / path.name.removesuffix(".yaml")
        if path.is_relative_to(staging_directory):
            return site_file.parent / path.relative_to(staging_directory)
        return path

    moves = {}
    model_path = model_source = staging_directory / MODEL_MEMBER
    recipe_path = recipe_source = staging_directory / RECIPE_MEMBER
    if (site_source := staging_directory / SITE_MEMBER).exists():
        with _collect_error(errors, SITE_MEMBER):
            site = load_site(site_source)
            moves[site_source] = site_file
            model_path = site.models or model_path
            recipe_path = site.recipe or recipe_path
    if model_source.exists():
        with _collect_error(errors, "the site's model"):
            names = read_model_bundle(model_source).file_names
            moves |= {model_source / name: resolve_destination(model_path) / name for name in names}
    if recipe_source.exists():
        with _collect_error(errors, "the site's recipe"):
            _validate_recipe(recipe_source)
            moves[recipe_source] = resolve_destination(recipe_path)
    return moves


def _install_file(source: Path, target: Path) -> None:
    with translate_write_errors(target), replace_atomically(target, follow_symlinks=False) as temporary_path:
        shutil.move(source, temporary_path)
        sync_path(temporary_path)  # before the old file is renamed, so that `target` is missing only briefly
        rename_with_timestamp(target, "before", DATABASE_FILE_SUFFIXES)
