"""Read a YOLO data set's data.yaml: its class names and the paths of its splits."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field

from spudsort.config.yaml_loader import YamlDocument
from spudsort_tools.dataset.annotations import ProblemCallback

CONVENTIONAL_STEMS = ("data", "dataset")


def _enumerate_names(names: object) -> object:
    return dict(enumerate(names)) if isinstance(names, list) else names


class _DataYamlSchema(BaseModel):
    names: Annotated[dict[int, str], BeforeValidator(_enumerate_names)]
    path: str = ""
    train: str | list[str] = []
    val: str | list[str] = Field(default=[], validation_alias=AliasChoices("val", "valid"))
    test: str | list[str] = []


@dataclass(frozen=True, slots=True)
class YoloDescription:
    class_names: dict[int, str]
    split_sources: list[tuple[str, Path]]  # a split, and an image directory or a text file that lists its images


def find_description(directory: Path) -> Path | None:
    """Return the data.yaml in `directory`. Another YAML file may be a training configuration, so it needs `names:`."""
    yaml_paths = sorted(
        path for path in directory.glob("*") if path.suffix.lower() in (".yaml", ".yml") and path.is_file()
    )
    conventional_paths = (path for path in yaml_paths if path.stem.lower() in CONVENTIONAL_STEMS)
    paths_with_names = (path for path in yaml_paths if b"names:" in path.read_bytes())
    return next(conventional_paths, None) or next(paths_with_names, None)


def read_description(path: Path, report_problem: ProblemCallback) -> YoloDescription:
    """Read the data.yaml at `path`. Split paths that do not exist go to `report_problem`."""
    content = YamlDocument(path).validate_schema(_DataYamlSchema)
    split_sources = []
    for split, entries in (("train", content.train), ("val", content.val), ("test", content.test)):
        for entry in [entries] if isinstance(entries, str) else entries:
            if source_path := _resolve_split_path(path.parent, content.path, entry):
                split_sources.append((split, source_path))
            else:
                report_problem(f"{path}: the {split} path {entry} does not exist. Correct the path or remove the line.")
    return YoloDescription({index: name.strip() for index, name in content.names.items()}, split_sources)


def _resolve_split_path(base_directory: Path, declared_root: str, entry: str) -> Path | None:
    """Also try each trailing part of `entry` in `base_directory`: it is often another computer's path, or has `..`."""
    components = [part for part in re.split(r"[\\/]+", entry.strip()) if part not in ("", ".", "..")]
    local_paths = [base_directory.joinpath(*components[start:]) for start in range(max(len(components), 1))]
    literal_path = base_directory / declared_root.replace("\\", "/") / entry.strip().replace("\\", "/")
    return next((path for path in (local_paths[0], literal_path, *local_paths[1:]) if path.exists()), None)
