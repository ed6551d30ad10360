"""Check the computer for conditions that would stop the sorter or leave a valve open."""

import grp
import os
import shutil
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from spudsort.daemon.health_monitor import OVERHEAT_THRESHOLD_C, RECOVERY_THRESHOLD_C
from spudsort.errors import InputError
from spudsort.faults import FAULT_DEFINITIONS
from spudsort.hardware.board_sensors import read_board_status
from spudsort_calibration import systemd_service
from spudsort_calibration.backends import device_discovery
from spudsort_calibration.prompter import Prompter

ROOT_DIRECTORY = Path("/")
GROUP_BY_DEVICE_PATTERN = {"gpiochip*": "gpio", "video*": "video", "media*": "video", "dma_heap/*": "video"}
# Bits of `vcgencmd get_throttled`.
UNDER_VOLTAGE_SINCE_BOOT = 1 << 16
THROTTLED_SINCE_BOOT = 1 << 18
MIN_FREE_DISK_MB = 500
STYLE_BY_RESULT = {"ok": "green", "unknown": "dim", "warning": "yellow", "fault": "bold red"}


@dataclass(frozen=True, slots=True)
class HealthCheck:
    """The outcome of one check. The field names are the keys of `health --json`."""

    name: str
    result: Literal["ok", "unknown", "warning", "fault"]
    detail: str


def print_checks(prompter: Prompter, checks: Sequence[HealthCheck]) -> None:
    for check in checks:
        prompter.print_message(f"{check.result:<8} {check.name}: {check.detail}", STYLE_BY_RESULT[check.result])


def run_board_checks() -> list[HealthCheck]:
    return [_check_strict_gpiod(), _check_device_permissions(), *_check_power_and_temperature()]


def run_all_checks(site_path: Path, state_directory: Path) -> list[HealthCheck]:
    """Run every check. Does not affect a running sorter."""
    sorter_check = check_sorter(state_directory)
    if chip_labels := device_discovery.list_gpio_chip_labels():
        checks = [HealthCheck("GPIO", "ok", ", ".join(chip_labels))]
    else:
        checks = [HealthCheck("GPIO", "fault", "no chip was found. Use sudo.")]
    # A running sorter has the camera open, and reports the camera's faults itself.
    if sorter_check.result == "unknown" and not systemd_service.is_running():
        names = [f"{camera.name} ({camera.source} {camera.device})" for camera in device_discovery.list_cameras()]
        checks.append(HealthCheck("cameras", "ok" if names else "fault", ", ".join(names) or "none. Check the cable."))
    free_mb = shutil.disk_usage(state_directory if state_directory.is_dir() else ROOT_DIRECTORY).free / 1e6
    disk_check = HealthCheck("disk", "ok" if free_mb >= MIN_FREE_DISK_MB else "warning", f"{free_mb:,.0f} MB are free")
    return [*checks, *run_board_checks(), disk_check, _check_site_file(site_path), sorter_check]


def check_sorter(state_directory: Path) -> HealthCheck:
    """Query the daemon whose control socket is in `state_directory`. The result is "unknown" if none is running."""
    from spudsort.daemon.control_socket import send_command

    try:
        status = send_command(state_directory, "status")
    except InputError as error:
        if systemd_service.is_running():
            return HealthCheck("sorter", "fault", f"the service is active, but does not respond. {error}")
        return HealthCheck("sorter", "unknown", "not running")
    faults = [f"{fault['name']}: {fault['detail']}. {fault['remedy']}" for fault in status["faults"]]
    return HealthCheck("sorter", "fault" if faults else "ok", " ".join(faults) or f"the state is {status['state']}")


def _check_strict_gpiod() -> HealthCheck:
    parameter_paths = ROOT_DIRECTORY.glob("sys/module/pinctrl_*/parameters/persist_gpio_*")
    values = [path.read_text("ascii").strip() for path in parameter_paths]
    if not values:
        return HealthCheck("strict_gpiod", "unknown", "this kernel does not report whether GPIO outputs persist")
    if set(values) == {"N"}:
        return HealthCheck("strict_gpiod", "ok", "a pin is released when its process exits")
    remedy = "Run the installer, which adds dtparam=strict_gpiod to config.txt, and reboot."
    return HealthCheck("strict_gpiod", "fault", f"disabled, so a crash could leave a valve open. {remedy}")


def _check_device_permissions() -> HealthCheck:
    """Check access for the groups gpio and video, which are the service's only privileges."""
    group_ids = {group.gr_name: group.gr_gid for group in grp.getgrall()}
    required_mode = stat.S_IRGRP | stat.S_IWGRP
    devices = [
        (path, group)
        for pattern, group in GROUP_BY_DEVICE_PATTERN.items()
        for path in sorted((ROOT_DIRECTORY / "dev").glob(pattern))
    ]
    for path, group in devices:
        if path.stat().st_gid != group_ids.get(group) or path.stat().st_mode & required_mode != required_mode:
            return HealthCheck("groups", "fault", f"the group {group} cannot access {path}. Run the installer again.")
        if not os.access(path, os.R_OK | os.W_OK):
            return HealthCheck("groups", "fault", f"you cannot access {path}. Use sudo, or join the group {group}.")
    if not devices:
        return HealthCheck("groups", "unknown", "no devices")
    return HealthCheck("groups", "ok", "gpio and video can access the devices")


def _check_power_and_temperature() -> Iterator[HealthCheck]:
    board = read_board_status(ROOT_DIRECTORY / "sys")
    throttle_flags = None
    with suppress(ValueError):
        throttle_flags = int(systemd_service.read_command_output("vcgencmd", "get_throttled").partition("=")[2], 16)
    _, power_remedy = FAULT_DEFINITIONS["under_voltage"]
    if board.under_voltage:
        yield HealthCheck("power", "fault", f"the supply voltage is low. {power_remedy}")
    elif throttle_flags is None:
        yield HealthCheck("power", "unknown", "no under-voltage alarm, but the history is unavailable")
    elif throttle_flags & UNDER_VOLTAGE_SINCE_BOOT:
        yield HealthCheck("power", "warning", f"under-voltage has occurred since boot. {power_remedy}")
    else:
        yield HealthCheck("power", "ok", "no under-voltage since boot")
    if board.temperature_c is None:
        yield HealthCheck("heat", "unknown", "no temperature sensor")
    elif board.temperature_c < RECOVERY_THRESHOLD_C and not (throttle_flags or 0) & THROTTLED_SINCE_BOOT:
        yield HealthCheck("heat", "ok", f"{board.temperature_c:.0f} °C")
    else:
        detail = f"{board.temperature_c:.0f} °C; the CPU has been or soon will be throttled. Check the fan and vents."
        yield HealthCheck("heat", "fault" if board.temperature_c >= OVERHEAT_THRESHOLD_C else "warning", detail)


def _check_site_file(site_path: Path) -> HealthCheck:
    from spudsort.inference.model import load_model
    from spudsort.site_loader import load_site
    from spudsort.sorting.sorter import Sorter

    if not site_path.exists():
        return HealthCheck("site file", "fault", f"{site_path} does not exist. Run: spudsort-calibrate")
    try:
        site = load_site(site_path, check_wiring=True)
        Sorter(site, load_model(site.models))
    except InputError as error:
        return HealthCheck("site file", "fault", str(error))
    if not site.geometry.landmarks:
        return HealthCheck("site file", "warning", "geometry.landmarks is empty, so a camera shift cannot be detected")
    return HealthCheck("site file", "ok", f"{site_path} and its model are valid")
