"""The working copy of the site file. site.yaml is only replaced atomically, by a complete and valid version.

Until then, the results of finished steps are stored in site.yaml.draft, whose first line lists the pending steps.
"""

import difflib
import hashlib
import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, TypeVar

from ruamel.yaml.error import YAMLError

from spudsort.config.site import Belt, CalibrationPoint, Ejector, Geometry, Millimetres, Site
from spudsort.config.yaml_loader import MAX_YAML_BYTES, YamlDocument, normalize_whitespace
from spudsort.errors import InputError
from spudsort.files import read_text, translate_write_errors, write_file_atomically
from spudsort.geometry.camera_model import CameraModel
from spudsort.site_loader import build_validated_camera_model, load_site
from spudsort_calibration.yaml_editor import apply_yaml_changes

NEW_SITE_TEXT = (
    "# Site configuration, measured by spudsort-calibrate. Comments that you add are preserved.\nformat: 1\n"
)
DRAFT_HEADER_PATTERN = re.compile(r"# Draft of (\w+)\. To do:(.*)\n")

Result = TypeVar("Result")


class _PartialGeometry(Geometry):
    camera_mm: tuple[Millimetres, Millimetres, float] = (0, 0, 0)
    points: tuple[CalibrationPoint, ...] = ()


class _PartialEjector(Ejector):
    x_mm: Millimetres = math.nan


class PartialSite(Site):
    """A site during commissioning. Values that have not been measured are empty, zero or NaN."""

    geometry: _PartialGeometry = _PartialGeometry()
    belt: Belt = Belt.model_construct(width_mm=0, speed_mm_s=0)
    ejectors: tuple[_PartialEjector, ...] = ()


class SiteDraft:
    """Unsaved changes to `site_path`, and the steps that remain.

    `step_names` are the steps that a new site file needs. An existing draft file is resumed, unless
    `ignore_draft_file` is true or the draft is stale, which means that the site file changed after it was written.
    """

    def __init__(self, site_path: Path, step_names: Sequence[str], *, ignore_draft_file: bool = False) -> None:
        self.site_path = site_path
        self.draft_path = site_path.with_name(site_path.name + ".draft")
        self._step_names = step_names
        self._saved_text = self._read_site_text()
        self._text = self._saved_text or NEW_SITE_TEXT
        self.pending_steps = [] if self._saved_text else list(step_names)
        self.is_resumed = False
        self.is_stale = False
        if self.draft_path.exists() and not ignore_draft_file:
            draft_text = normalize_whitespace(read_text(self.draft_path, MAX_YAML_BYTES))
            header = DRAFT_HEADER_PATTERN.match(draft_text)
            self.is_stale = header is None or header[1] != self._hash_saved_text()
            if header and not self.is_stale:
                self._text = draft_text[header.end() :]
                self.is_resumed = True
                self.pending_steps = [name for name in step_names if name in header[2].split()]

    @property
    def partial_site(self) -> PartialSite:
        return self._parse_text(lambda path: YamlDocument(path).validate_schema(PartialSite))

    def load_site(self, *, check_wiring: bool = True) -> Site:
        """Return the draft as a complete site. Raises InputError if it is incomplete or invalid."""
        base_directory = self.site_path.parent
        return self._parse_text(lambda path: load_site(path, check_wiring=check_wiring, base_directory=base_directory))

    def load_camera_model(self, size_px: tuple[int, int]) -> CameraModel:
        """Return the camera model, validated for frames of `size_px`. Does not require any ejectors."""
        return self._parse_text(
            lambda path: build_validated_camera_model(YamlDocument(path), self.partial_site, size_px)
        )

    def update_values(self, **changes: Any) -> None:
        """Apply `changes`, which are keyed by section name, in memory. See `apply_yaml_changes` for their format."""
        try:
            self._text = apply_yaml_changes(self._text, changes)
        except YAMLError as error:
            raise InputError(f"{self.site_path}: cannot be edited ({error}). Correct it, or move it away.") from error

    @contextmanager
    def update_or_roll_back(self, **changes: Any) -> Iterator[None]:
        """Apply `changes`, and revert them if the `with` block raises InputError."""
        previous_text = self._text
        try:
            self.update_values(**changes)
            yield
        except InputError:
            self._text = previous_text
            raise

    def invalidate_steps(self, *step_names: str) -> None:
        self.pending_steps = [name for name in self._step_names if name in (*self.pending_steps, *step_names)]

    def finish_step(self, step_name: str) -> None:
        self.pending_steps = [name for name in self.pending_steps if name != step_name]

    def clear_settings(self) -> None:
        self._text = NEW_SITE_TEXT
        self.invalidate_steps(*self._step_names)

    def compute_diff(self) -> list[str]:
        """Return the lines of a unified diff from the site file to the draft, without the file headers."""
        return list(difflib.unified_diff(self._saved_text.splitlines(), self._text.splitlines(), n=1, lineterm=""))[2:]

    def save_draft(self) -> None:
        header = f"# Draft of {self._hash_saved_text()}. To do: {' '.join(self.pending_steps)}\n"
        self._write_file(self.draft_path, header + self._text)

    def save_site_file(self) -> Path | None:
        """Replace the site file and delete the draft file. Return the backup's path, if a backup was written."""
        if self._read_site_text() != self._saved_text:
            raise InputError(
                f"{self.site_path}: was modified during this run, so it was not overwritten. Run the step again."
            )
        backup_path = None
        if self.compute_diff():
            if self.site_path.exists():
                stem = f"{self.site_path.name}.before-{time.strftime('%Y%m%d-%H%M%S')}"
                candidates = (self.site_path.with_name(stem + (f"-{index}" if index > 1 else "")) for index in count(1))
                backup_path = next(path for path in candidates if not path.exists())
                self._write_file(backup_path, self.site_path.read_bytes())
            self._write_file(self.site_path, self._text)
        self._saved_text = self._text
        with translate_write_errors(self.draft_path):
            self.draft_path.unlink(missing_ok=True)
        return backup_path

    def _read_site_text(self) -> str:
        return normalize_whitespace(read_text(self.site_path, MAX_YAML_BYTES)) if self.site_path.exists() else ""

    def _hash_saved_text(self) -> str:
        return hashlib.sha256(self._saved_text.encode()).hexdigest()[:12]

    def _parse_text(self, load_file: Callable[[Path], Result]) -> Result:
        """Call `load_file` on a temporary copy of the draft, so that the wizard parses exactly as the sorter does."""
        with NamedTemporaryFile("w", encoding="utf-8") as temporary_file:
            temporary_file.write(self._text)
            temporary_file.flush()
            try:
                return load_file(Path(temporary_file.name))
            except InputError as error:
                message = str(error)
                if self._text != self._saved_text:  # the line numbers would not match the site file
                    message = re.sub(rf"{re.escape(temporary_file.name)}, line \d+: ", "", message)
                raise InputError(message.replace(temporary_file.name, str(self.site_path))) from error

    def _write_file(self, path: Path, content: str | bytes) -> None:
        """Write `content` to `path` with the mode and owner of the site file."""
        with translate_write_errors(path):
            if self.site_path.exists():
                write_file_atomically(path, content, permissions_from=self.site_path)
            else:
                write_file_atomically(path, content, mode=0o644)  # the service reads the file as another user
