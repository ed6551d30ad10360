"""Write the diagnostics for a support request to a zip file. Includes a fixed list of items, with secrets redacted."""

import json
import platform
import re
import zipfile
from collections.abc import Generator
from contextlib import closing
from dataclasses import asdict
from importlib import metadata
from itertools import islice
from pathlib import Path

import cv2
import numpy as np

from spudsort.arrays import Image
from spudsort.config.yaml_loader import MAX_YAML_BYTES
from spudsort.daemon.control_socket import open_connection, read_response
from spudsort.errors import InputError
from spudsort.files import read_text, replace_atomically, translate_write_errors
from spudsort.state_directory import lock_hardware
from spudsort_calibration import health_checks, systemd_service
from spudsort_calibration.backends.base import SceneRequest
from spudsort_calibration.backends.hardware import HardwareBackend
from spudsort_calibration.site_draft import SiteDraft
from spudsort_calibration.yaml_editor import COMMENT_PATTERN

FRAME_COUNT = 3
FRAME_STRIDE = 10
LOG_LINE_COUNT = 5000
REDACTED = "(redacted)"
REDACTION_RULES = (
    # A GStreamer pipeline may contain camera credentials in any form, on any number of lines.
    (re.compile(r"(?im)^([ \t]*)(.*?\bpipeline\W? *:).*(?:\n(?:\1[ \t].*)?$)*"), rf"\1\2 {REDACTED}"),
    (re.compile(r"(\w://)\S+"), rf"\1{REDACTED}"),
    (re.compile(r"(?i)((?:pass\w{0,6}|pw|secret|token|key|cookie|authorization)\W? *[=:]).*"), rf"\1 {REDACTED}"),
)


def redact_secrets(text: str) -> str:
    for pattern, replacement in REDACTION_RULES:
        text = pattern.sub(replacement, text)
    return text


def write_support_bundle(archive_path: Path, site_path: Path, state_directory: Path) -> list[str]:
    """Write `archive_path` and return the names of its files. Unavailable items are listed in missing.txt."""
    if archive_path.exists():
        raise InputError(f"{archive_path}: exists already. Choose another name.")
    packages = sorted({f"{package.name} {package.version}" for package in metadata.distributions()})
    checks = [
        asdict(check) | {"detail": redact_secrets(check.detail)}
        for check in health_checks.run_all_checks(site_path, state_directory)
    ]
    journal_text = systemd_service.read_command_output(
        "journalctl", "--unit", systemd_service.UNIT_NAME, "--lines", str(LOG_LINE_COUNT), "--no-pager"
    )
    contents: dict[str, str | bytes] = {
        "health.json": json.dumps(checks, indent=1),
        "versions.txt": "\n".join([platform.platform(), f"Python {platform.python_version()}", *packages]),
        "journal.txt": redact_secrets(journal_text),
    }
    error_messages = [] if journal_text else ["The log cannot be read. Use sudo."]
    try:
        site_text = "\n".join(read_text(site_path, MAX_YAML_BYTES).splitlines())
        contents["site.yaml"] = redact_secrets(COMMENT_PATTERN.sub("", site_text))  # comments may contain passwords
        with closing(_capture_images(site_path, state_directory)) as images:
            for index, image in enumerate(islice(images, 0, (FRAME_COUNT - 1) * FRAME_STRIDE + 1, FRAME_STRIDE)):
                contents[f"frame-{index + 1}.jpg"] = cv2.imencode(".jpg", image)[1].tobytes()
    except InputError as error:
        error_messages.append(redact_secrets(str(error)))
    if error_messages:
        contents["missing.txt"] = "\n".join(error_messages)
    with (
        translate_write_errors(archive_path),
        replace_atomically(archive_path) as temporary_path,
        zipfile.ZipFile(temporary_path, "x", zipfile.ZIP_DEFLATED) as archive,
    ):
        for file_name, content in contents.items():
            archive.writestr(file_name, content)
    return list(contents)


def _capture_images(site_path: Path, state_directory: Path) -> Generator[Image, None, None]:
    """Yield images from the running sorter without interrupting it, or from the camera if no sorter is running."""
    if health_checks.check_sorter(state_directory).result == "unknown":
        with lock_hardware(), closing(HardwareBackend()) as backend:
            settings = SiteDraft(site_path, (), ignore_draft_file=True).partial_site.camera
            yield from (frame.image for frame in backend.capture_frames(settings, SceneRequest.BELT))
    with open_connection(state_directory, "frames") as stream:
        while True:
            shape = read_response(stream)["shape"]
            if len(pixels := stream.read(int(np.prod(shape)))) == np.prod(shape):
                yield np.frombuffer(pixels, np.uint8).reshape(shape)
