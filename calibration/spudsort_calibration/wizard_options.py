"""The wizard's command-line options."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel


class WizardOptions(BaseModel):
    """Each field has the name of the Typer parameter in `cli.py` that sets it."""

    site_path: Path | None = None
    simulate: bool = False
    seed: int = 0
    inject_errors: bool = False
    photo_paths: Sequence[Path] = ()
    video_path: Path | None = None
    chessboard_shape: str | None = None
    answers: Sequence[str] = ()
    assume_yes: bool = False
    preview_directory: Path | None = None
    state_directory: Path | None = None
    as_json: bool = False

    @property
    def has_recorded_input(self) -> bool:
        return bool(self.photo_paths or self.video_path)
