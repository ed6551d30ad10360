"""Editing and saving the site file."""

from pathlib import Path

import pytest
from fake_belt import SITE_TEXT

from spudsort.errors import InputError
from spudsort.site_loader import load_site
from spudsort_calibration.site_draft import SiteDraft

COMMENTED_TEXT = "# Line 2, Größe\n" + SITE_TEXT.replace("1000}", "1000}  # from the nameplate\n# Valves from 2024")
STEP_NAMES = ("machine", "speed")


@pytest.fixture
def site_path(tmp_path):
    (tmp_path / "site.yaml").write_text(COMMENTED_TEXT)
    return tmp_path / "site.yaml"


def make_draft(site_path, **changes):
    draft = SiteDraft(site_path, STEP_NAMES)
    draft.update_values(**changes)
    return draft


def test_save_changes_only_the_edited_value_and_writes_a_backup(site_path):
    site_path.chmod(0o640)
    draft = make_draft(site_path, belt={"speed_mm_s": 1040.0})
    assert [line[0] for line in draft.compute_diff() if line[0] in "+-"] == ["-", "+"]
    backup_path = draft.save_site_file()
    assert site_path.read_text() == COMMENTED_TEXT.replace("1000}", "1040}")
    assert backup_path.read_text() == COMMENTED_TEXT
    assert site_path.stat().st_mode & 0o777 == 0o640
    assert make_draft(site_path, belt={"speed_mm_s": 990}).save_site_file() != backup_path


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + COMMENTED_TEXT.replace("\n", "\r\n"),
        COMMENTED_TEXT.replace("\n", "\r"),
        COMMENTED_TEXT.upper(),
        COMMENTED_TEXT.replace("x_mm: ", "X mm:\N{NO-BREAK SPACE}"),
        "---\n" + COMMENTED_TEXT.replace("belt: {", "belt:\t{") + "encoder:\n",
        COMMENTED_TEXT.replace("pin: 11", "pin: 011"),
        COMMENTED_TEXT.replace("- {pin: 9", "- &first {pin: 9").replace("pin: 11, x_mm: 650", "<<: *first, pin: 11"),
    ],
)
def test_edit_gives_the_same_site_for_every_formatting_variant(site_path, text):
    changes = {"ejectors": [{"x_mm": 700}, {"x_mm": 650}], "encoder": {"pin": 4, "mm_per_count": 0.5}}
    make_draft(site_path, **changes).save_site_file()
    expected_site = load_site(site_path)
    site_path.write_bytes(text.encode())
    make_draft(site_path, **changes).save_site_file()
    assert load_site(site_path) == expected_site
    assert site_path.read_text().count("#") == 3


def test_comment_is_preserved_when_the_preceding_value_is_deleted(site_path):
    site_path.write_text(COMMENTED_TEXT + "# the end\n")
    make_draft(site_path, ejectors=[{"pin": 12}]).save_site_file()
    assert "# the end" in site_path.read_text()


def test_failed_write_preserves_the_site_file(site_path, monkeypatch):
    original_replace = Path.replace

    def replace_on_full_disk(self, target):
        if target == site_path:
            raise OSError(28, "No space left on device")
        return original_replace(self, target)

    monkeypatch.setattr(Path, "replace", replace_on_full_disk)
    with pytest.raises(InputError, match="No space left"):
        make_draft(site_path, belt={"speed_mm_s": 1040}).save_site_file()
    assert site_path.read_text() == COMMENTED_TEXT
    assert not list(site_path.parent.glob(".*"))


def test_concurrent_edit_is_not_overwritten(site_path):
    draft = make_draft(site_path, belt={"speed_mm_s": 1040})
    draft.save_draft()
    site_path.write_text(SITE_TEXT)
    with pytest.raises(InputError, match="modified during this run"):
        draft.save_site_file()
    assert SiteDraft(site_path, STEP_NAMES).is_stale
    assert SiteDraft(site_path, STEP_NAMES).partial_site.belt.speed_mm_s == 1000
