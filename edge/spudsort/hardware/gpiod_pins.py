"""GPIO pins through the kernel's character device, for Jetson and for active-low driver boards."""

from pathlib import Path

import gpiod
from gpiod.line import Bias, Direction, Value

from spudsort.hardware.pins import PI_CHIPS, PinError, PinPlan

DEVICE_DIRECTORY = Path("/dev")
CONSUMER = "spudsort"


def list_chips() -> dict[Path, str | OSError]:
    """Return each GPIO chip's label, or the error from reading it, by device path."""
    labels: dict[Path, str | OSError] = {}
    for path in sorted(DEVICE_DIRECTORY.glob("gpiochip*")):
        try:
            with gpiod.Chip(str(path)) as chip:
                labels[path] = chip.get_info().label
        except OSError as error:
            labels[path] = error
    return labels


def find_chip(label: str | None) -> Path:
    """Return the device of the chip with `label` (default: a Pi's header chip). Chip numbers vary between kernels."""
    expected_labels = (label,) if label else PI_CHIPS
    found_labels = []
    for path, chip_label in list_chips().items():
        if chip_label in expected_labels:
            return path.resolve()
        found_labels.append(chip_label if isinstance(chip_label, str) else f"{path.name} ({chip_label.strerror})")
    raise PinError(
        f"no GPIO chip is labelled {' or '.join(expected_labels)}; found: {', '.join(found_labels) or 'none'}"
    )


class GpiodPins:
    def __init__(self, plan: PinPlan, chip: Path) -> None:
        self._outputs = plan.outputs
        # The request sets the polarity and the initial level, so a line is never briefly active.
        output_settings = gpiod.LineSettings(
            direction=Direction.OUTPUT, active_low=plan.active_low, output_value=Value.INACTIVE
        )
        input_settings = gpiod.LineSettings(direction=Direction.INPUT, bias=Bias.PULL_UP, active_low=True)
        self._lines = gpiod.request_lines(
            str(chip),
            {pin: output_settings if pin in plan.outputs else input_settings for pin in (*plan.outputs, *plan.inputs)},
            consumer=CONSUMER,
        )

    def write(self, pin: int, is_active: bool) -> None:
        self._lines.set_value(pin, Value.ACTIVE if is_active else Value.INACTIVE)

    def is_closed(self, pin: int) -> bool:
        return self._lines.get_value(pin) is Value.ACTIVE

    def close(self) -> None:
        self._lines.set_values(dict.fromkeys(self._outputs, Value.INACTIVE))
        self._lines.release()
