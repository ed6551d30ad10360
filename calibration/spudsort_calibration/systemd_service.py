"""Stop the sorter's systemd service for calibration, and start it afterwards."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from spudsort.errors import InputError
from spudsort.state_directory import lock_hardware
from spudsort_calibration.prompter import Prompter

UNIT_NAME = "spudsort"
SYSTEMCTL_TIMEOUT_S = 90


def read_command_output(*command: str) -> str:
    """Return the standard output of `command`, or an empty string if the program is missing or fails."""
    try:
        process = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return process.stdout


def get_active_state() -> str | None:
    """Return the unit's ActiveState, or None if the service is not installed."""
    lines = read_command_output("systemctl", "show", "--property=LoadState,ActiveState", UNIT_NAME).split()
    properties = dict(line.partition("=")[::2] for line in lines)
    return properties.get("ActiveState") if properties.get("LoadState") == "loaded" else None


def is_running() -> bool:
    """Return whether the service is running. A restarting service counts, because it may claim the pins at any time."""
    return get_active_state() not in (None, "inactive", "failed")


def run_systemctl(action: str) -> None:
    """Run `systemctl` on the unit. `action` is start, stop or restart."""
    try:
        subprocess.run(["systemctl", action, UNIT_NAME], capture_output=True, timeout=SYSTEMCTL_TIMEOUT_S, check=True)
    except (OSError, subprocess.SubprocessError) as error:
        remedy = f"Run this with sudo, or see: journalctl -u {UNIT_NAME}"
        raise InputError(f"The sorter's service failed to {action}. {remedy}") from error


@contextmanager
def acquire_hardware(prompter: Prompter) -> Iterator[None]:
    """Stop the service with the technician's consent, and hold the hardware lock.

    Never restarts the service on exit: after a dropped connection, the technician may be reaching into the machine.
    """
    was_running = is_running()
    if was_running:
        if not prompter.ask_consent("stop-service", "The sorter is running, and uses the camera and valves. Stop it?"):
            raise InputError("This step needs the camera and valves. Stop the sorter, or use photos or --video.")
        run_systemctl("stop")
    try:
        with lock_hardware():
            yield
    except BaseException:
        if was_running:
            with suppress(OSError):
                prompter.print_warning(f"The sorter remains stopped. To start it: sudo systemctl start {UNIT_NAME}")
        raise


def offer_to_start(prompter: Prompter) -> None:
    """Start the service with the technician's consent. Restarts a running service, to reload the site file."""
    if get_active_state() is None:
        return
    action = "restart" if is_running() else "start"
    if prompter.ask_consent("start-service", f"Is everyone clear of the machine, and may the sorter {action}?"):
        run_systemctl(action)
        prompter.print_message("The sorter is running. Check its status with: sudo spudsort status")
    else:
        prompter.print_message(f"When you are ready: sudo systemctl {action} {UNIT_NAME}")
