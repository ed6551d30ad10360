"""The true parameters of a simulated machine, which the wizard's steps must measure."""

from dataclasses import dataclass

import numpy as np

from spudsort.config.site import Belt, CameraConfig, Ejector, Site
from spudsort.emulator.layout import BANK_X_MM, BELT_WIDTH_MM, EJECTOR_PINS, FRAME_SIZE_PX, build_camera_geometry

NOMINAL_SPEED_MM_S = 1000
TAPE_ERROR_MM = 15
ENCODER_PIN = 4
CAMERA_DISTANCE_MM = 900
PX_PER_MM = 1.36


@dataclass(frozen=True, slots=True)
class GroundTruth:
    """The parameters of one simulated machine. The defaults are the worst case of each parameter."""

    tilt_deg: float = 30
    k1: float = -0.2  # radial distortion coefficient
    open_ms: float = 40
    close_ms: float = 24
    tape_error_mm: float = TAPE_ERROR_MM
    speed_mm_s: float = 1.1 * NOMINAL_SPEED_MM_S
    mm_per_count: float = 0.4
    swapped_ejector_index: int = 4  # the wires of this ejector and the next are swapped
    bank_count: int = 1
    flicker_depth: float = 0  # relative amplitude of the lamps' flicker, on 50 Hz mains
    seed: int = 0

    @classmethod
    def from_seed(cls, seed: int) -> "GroundTruth":
        """Return a random machine. `seed` 0 returns the worst case."""
        if seed == 0:
            return cls()
        rng = np.random.default_rng(seed)
        open_ms = rng.uniform(5, 40)
        return cls(
            tilt_deg=rng.uniform(-30, 30),
            k1=rng.uniform(-0.25, -0.08),
            open_ms=open_ms,
            close_ms=open_ms * rng.uniform(0.4, 0.8),
            tape_error_mm=TAPE_ERROR_MM * int(rng.choice([-1, 1])),
            speed_mm_s=NOMINAL_SPEED_MM_S * float(rng.choice([0.9, 1.1])),
            mm_per_count=rng.uniform(0.2, 1),
            swapped_ejector_index=int(rng.integers(len(EJECTOR_PINS) - 1)),
            seed=seed,
        )

    @property
    def site(self) -> Site:
        pins = list(EJECTOR_PINS)
        swap_index = self.swapped_ejector_index
        pins[swap_index : swap_index + 2] = pins[swap_index + 1], pins[swap_index]
        lane_count = len(EJECTOR_PINS) // self.bank_count
        lane_width_mm = BELT_WIDTH_MM / lane_count
        ejectors = tuple(
            Ejector(
                pin=pin,
                # With a negative tilt the lens is downstream of its field of view, so the banks move downstream too.
                x_mm=BANK_X_MM + 200 * (index // lane_count + (self.tilt_deg < 0)),
                y_mm=(lane_width_mm * (index % lane_count), lane_width_mm * (index % lane_count + 1)),
                open_ms=self.open_ms,
                close_ms=self.close_ms,
            )
            for index, pin in enumerate(pins)
        )
        return Site(
            geometry=build_camera_geometry(0, CAMERA_DISTANCE_MM, self.tilt_deg, FRAME_SIZE_PX, PX_PER_MM, self.k1),
            camera=CameraConfig(size_px=FRAME_SIZE_PX),
            belt=Belt(width_mm=BELT_WIDTH_MM, speed_mm_s=self.speed_mm_s),
            ejectors=ejectors,
        )
