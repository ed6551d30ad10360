"""A machine's pin assignment, and the interface of the pin drivers. Must not import numpy, OpenCV or pydantic."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

PI_CHIPS = ("pinctrl-rp1", "pinctrl-bcm2711", "pinctrl-bcm2835")


class PinError(Exception):
    """A pin could not be claimed."""


@dataclass(frozen=True, slots=True)
class PinPlan:
    """The driver and the pin numbers of one machine. The field names are the keys of `pins.json`."""

    driver: Literal["gpiozero", "gpiod", "log"]
    valves: tuple[int, ...]
    chip: str | None = None
    active_low: bool = False
    heartbeat: int | None = None
    feed_permit: int | None = None
    air: int | None = None
    guard: int | None = None
    log: str = "/dev/null"
    log_origin_s: float = 0  # the log's time zero, on the monotonic clock

    @property
    def outputs(self) -> tuple[int, ...]:
        return (*self.valves, *(pin for pin in (self.heartbeat, self.feed_permit) if pin is not None))

    @property
    def inputs(self) -> tuple[int, ...]:
        return tuple(pin for pin in (self.air, self.guard) if pin is not None)


class Pins(Protocol):
    """A driver claims every output as inactive. `is_active` is the logical level, independent of the polarity."""

    def write(self, pin: int, is_active: bool) -> None: ...

    def is_closed(self, pin: int) -> bool:
        """Whether the contact between an input and ground is closed."""

    def close(self) -> None:
        """Deactivate every output, and release the pins."""


def open_pins(plan: PinPlan) -> Pins:
    """Claim the pins of `plan` with its driver. Raises `PinError` on any failure."""
    try:
        if plan.driver == "log":
            from spudsort.hardware.logged_pins import LoggedPins

            return LoggedPins(Path(plan.log), plan.log_origin_s)
        from spudsort.hardware.gpiod_pins import GpiodPins, find_chip

        chip = find_chip(plan.chip)
        if plan.driver == "gpiod":
            return GpiodPins(plan, chip)
        from gpiozero.pins.lgpio import LGPIOFactory

        from spudsort.hardware.gpiozero_pins import GpiozeroPins

        # Without an explicit factory, gpiozero would fall back to another with only a warning.
        return GpiozeroPins(plan, LGPIOFactory(chip=int(chip.name.removeprefix("gpiochip"))))
    except Exception as error:  # each library has its own exception types, and lgpio's have no other common base
        raise PinError(str(error) or type(error).__name__) from error
