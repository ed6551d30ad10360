"""Read the computer's temperature and its under-voltage alarm from sysfs."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, slots=True)
class BoardStatus:
    temperature_c: float | None = None
    under_voltage: bool = False


def read_board_status(sysfs: Path = Path("/sys")) -> BoardStatus:
    millidegrees = _read_integers(sysfs, "class/thermal/thermal_zone*/temp")
    alarms = _read_integers(sysfs, "class/hwmon/hwmon*/in0_lcrit_alarm")
    return BoardStatus(temperature_c=max(millidegrees) / 1000 if millidegrees else None, under_voltage=any(alarms))


def _read_integers(sysfs: Path, pattern: str) -> list[int]:
    values = []
    for path in sysfs.glob(pattern):
        try:
            with path.open("rb", buffering=0) as file:
                values.append(int(file.read(32) or b""))
        except (OSError, ValueError):  # a Jetson's zones cannot be read while their component is powered down
            continue
    return values
