"""The argument and the result type of every wizard step."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spudsort_calibration.backends.base import Backend
from spudsort_calibration.image_preview import ImagePreview
from spudsort_calibration.prompter import Prompter
from spudsort_calibration.site_draft import SiteDraft

StepResult = dict[str, Any]  # printed by --json


@dataclass(frozen=True, slots=True)
class StepContext:
    prompter: Prompter
    backend: Backend
    draft: SiteDraft
    preview: ImagePreview
    state_directory: Path
    chessboard_shape: tuple[int, int] | None = None  # inner corner counts, if the lens step uses a plain chessboard
