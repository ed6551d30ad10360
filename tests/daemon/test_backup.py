import shutil
import zipfile
from contextlib import closing

import pytest
from fake_belt import SITE_TEXT, make_graded_tuber
from typer.testing import CliRunner

from spudsort.cli import app
from spudsort.inference.model_files import DEFAULT_MODEL_DIRECTORY, read_model_bundle
from spudsort.records.recorder import Recorder
from spudsort.records.report_queries import read_lots

# The archive name of each item's file, and its path below a machine's root directory.
ITEM_PATHS = {
    "site.yaml": "etc/site.yaml",
    "recipe.yaml": "etc/recipe.yaml",
    "model/detector.tflite": "etc/model/detector.tflite",
    "choices.json": "state/choices.json",
    "recipes/chips.yaml": "state/recipes/chips.yaml",
    "models/farm/detector.tflite": "state/models/farm/detector.tflite",
    "records.sqlite": "state/records.sqlite",
}


@pytest.fixture
def machine_root(tmp_path):
    root = tmp_path / "machine"
    for directory in ("etc/model", "state/models/farm"):
        shutil.copytree(DEFAULT_MODEL_DIRECTORY, root / directory)
    (root / "state/recipes").mkdir()
    (root / "etc/site.yaml").write_text(SITE_TEXT + "models: model\nrecipe: recipe.yaml\n")
    (root / "etc/recipe.yaml").write_text("undersize: {mesh_mm: 30}")
    (root / "state/recipes/chips.yaml").write_text("defects: {Taught Defect: {sensitivity: 60}}")
    (root / "state/choices.json").write_text('{"paused": true}')
    with closing(Recorder(root / "state/records.sqlite", 10)) as recorder:
        recorder.add_tubers(make_graded_tuber(index) for index in range(1, 301))
    return root


def run_command(command, archive, root):
    arguments = [command, archive, "--site", root / "etc/site.yaml", "--state", root / "state"]
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def corrupt_file(path):
    """Overwrite one page of tuber rows in a database, which no report reads; truncate any other file."""
    content = path.read_bytes()
    if path.suffix == ".sqlite":
        path.write_bytes(content[:-8192] + b"\xff" * 4096 + content[-4096:])
    else:
        path.write_bytes(content[:1000] if path.suffix == ".tflite" else b"")


def write_unvalidated_archive(archive, root):
    """Use the layout of version 0.1.0, which saved files without validating them."""
    with zipfile.ZipFile(archive, "w") as zip_file:
        for directory in (root / "etc", root / "state"):
            for path in filter(lambda path: path.is_file(), directory.rglob("*")):
                zip_file.write(path, path.relative_to(directory))


def list_missing_items(root):
    return {name for name, path in ITEM_PATHS.items() if not (root / path).exists()}


def test_intact_machine_round_trips_without_errors_or_temporary_files(machine_root, tmp_path):
    assert run_command("backup", tmp_path / "backup.zip", machine_root).exit_code == 0
    assert run_command("restore", tmp_path / "backup.zip", tmp_path / "spare").exit_code == 0
    assert not list_missing_items(tmp_path / "spare")
    assert not list(tmp_path.rglob(".*"))
    assert read_lots(tmp_path / "spare/state/records.sqlite")[0].tuber_count == 300


@pytest.mark.parametrize("item", ITEM_PATHS)
def test_backup_reports_a_corrupt_item_and_saves_the_others(machine_root, tmp_path, item):
    corrupt_file(machine_root / ITEM_PATHS[item])
    result = run_command("backup", tmp_path / "backup.zip", machine_root)
    assert result.exit_code == 2
    assert str(machine_root / ITEM_PATHS[item]) in result.output
    result = run_command("restore", tmp_path / "backup.zip", tmp_path / "spare")
    assert str(machine_root / ITEM_PATHS[item]) in result.output
    dependent_items = {"recipe.yaml", "model/detector.tflite"} if item == "site.yaml" else set()
    assert list_missing_items(tmp_path / "spare") == {item} | dependent_items


@pytest.mark.parametrize("item", ITEM_PATHS)
def test_restore_skips_only_the_corrupt_item_of_an_unvalidated_archive(machine_root, tmp_path, item):
    corrupt_file(machine_root / ITEM_PATHS[item])
    write_unvalidated_archive(tmp_path / "backup.zip", machine_root)
    result = run_command("restore", tmp_path / "backup.zip", tmp_path / "spare")
    assert result.exit_code == 2
    assert f"backup.zip/{item}" in result.output
    assert list_missing_items(tmp_path / "spare") == {item}


def test_member_with_a_wrong_crc_does_not_replace_the_installed_file(machine_root, tmp_path):
    archive = tmp_path / "backup.zip"
    write_unvalidated_archive(archive, machine_root)
    archive.write_bytes(archive.read_bytes().replace(b"mesh_mm: 30", b"mesh_mm: 90"))
    result = run_command("restore", archive, machine_root)
    assert result.exit_code == 2
    assert "Skipped recipe.yaml" in result.output
    assert (machine_root / "etc/recipe.yaml").read_text() == "undersize: {mesh_mm: 30}"
    assert read_model_bundle(machine_root / "state/models/farm").file_names == read_model_bundle().file_names


def test_backup_reports_a_missing_state_directory(machine_root, tmp_path):
    shutil.rmtree(machine_root / "state")
    result = run_command("backup", tmp_path / "backup.zip", machine_root)
    assert result.exit_code == 2
    assert "Skipped the state directory" in result.output
