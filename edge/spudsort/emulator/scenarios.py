"""The emulator's scenarios. Has no slow imports, so that `--help` can list the names."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Scenario:
    """The belt, camera tilt and crop of one emulated conveyor."""

    speed_mm_s: float = 1000
    tubers_per_s: float = 25
    length_range_mm: tuple[float, float] = (48, 100)
    defect_fraction: float = 0.2
    varieties: tuple[str, ...] = ("white", "yellow", "buff", "russet", "red", "pink")
    belt_colour: str = "black"
    tilt_deg: float = 10
    rolling_fraction: float = 0.03  # of objects that move relative to the belt: half roll, and half slide
    has_rollers: bool = False
    flight_mm: float = 0  # distance from the belt's end to the ejectors; 0 means ejectors above the belt
    stop_at_s: float | None = None
    pile_fraction: float = 0  # of objects that become the base of a pile


SCENARIOS = {
    "flat": Scenario(),
    "rolling": Scenario(rolling_fraction=0.4, tubers_per_s=18, belt_colour="green"),
    "rollers": Scenario(
        has_rollers=True, speed_mm_s=600, tubers_per_s=20, length_range_mm=(55, 100), belt_colour="grey"
    ),
    "flight": Scenario(flight_mm=200, speed_mm_s=1500, tubers_per_s=35, tilt_deg=25, belt_colour="blue"),
    "stop": Scenario(stop_at_s=2.5, belt_colour="blue"),
    "dense": Scenario(speed_mm_s=2000, tubers_per_s=100, rolling_fraction=0),
    "seed": Scenario(length_range_mm=(25, 50), tubers_per_s=40, belt_colour="blue"),
    "bakers": Scenario(length_range_mm=(110, 180), tubers_per_s=8, belt_colour="white"),
    "heaps": Scenario(pile_fraction=0.08, tubers_per_s=12, rolling_fraction=0),
}
