"""Generate synthetic objects on the belt, and compute each object's pose as a function of time."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from spudsort.arrays import Array
from spudsort.emulator.layout import ACTUAL_SPEED_RATIO, BELT_WIDTH_MM, FEED_X_MM, ROLLERS, compute_belt_travel_mm
from spudsort.emulator.object_factory import SyntheticObject, make_synthetic_object, sample_object_kind
from spudsort.emulator.raycast import make_rotation_matrix
from spudsort.emulator.scenarios import Scenario
from spudsort.labels import CLASSES, NORMAL

CAMERA_X_RANGE_MM = (-300, 50)
SLIP_TIME_CONSTANT_RANGE_S = (1.5, 5.0)
SLIP_SPEED_RANGE_MM_S = (40, 160)


@dataclass(frozen=True, slots=True)
class Trajectory:
    """The motion of one synthetic object. Has no textures, so it is cheap to store as ground truth."""

    kind: str
    grade: str
    surface_points_mm: Array
    belt_offset_mm: float  # x minus the belt travel
    y_mm: float
    heading_rad: float
    fed_at_s: float
    slip_velocity_mm_s: tuple[float, float] = (0, 0)  # relative to the belt at `fed_at_s`; decays exponentially
    slip_time_constant_s: float = 1
    is_rolling: bool = False
    initial_roll_rad: float = 0
    elevation_mm: float = 0  # above the belt, in a pile
    is_piled: bool = False

    def compute_slip_mm(self, at_s: Array | float) -> Array:
        """Return the (x, y) displacement relative to the belt between `fed_at_s` and `at_s`."""
        effective_duration_s = self.slip_time_constant_s * (
            1 - np.exp(-np.maximum(at_s - self.fed_at_s, 0) / self.slip_time_constant_s)
        )
        return np.multiply.outer(effective_duration_s, self.slip_velocity_mm_s)

    def compute_origin_mm(self, scenario: Scenario, at_s: Array | float) -> Array:
        """Return the (x, y) position of the object's origin at `at_s`."""
        return self.compute_slip_mm(at_s) + np.stack(
            np.broadcast_arrays(self.belt_offset_mm + compute_belt_travel_mm(scenario, at_s), self.y_mm), -1
        )

    @property
    def radius_mm(self) -> float:
        return float(np.ptp(self.surface_points_mm[:, 1:], axis=0).mean() / 2)

    def compute_roll_rad(self, scenario: Scenario, at_s: float) -> float:
        """Return the angle through which the object has rolled about its long axis by `at_s`."""
        if scenario.has_rollers:
            return ROLLERS.turn_ratio * float(compute_belt_travel_mm(scenario, at_s)) / self.radius_mm
        return (
            self.is_rolling
            * float(self.compute_slip_mm(at_s) @ (np.sin(self.heading_rad), -np.cos(self.heading_rad)))
            / self.radius_mm
        )

    def compute_pose(self, scenario: Scenario, at_s: float) -> tuple[Array, Array]:
        """Return the object's rotation matrix and the (x, y, z) position of its origin in mm."""
        roll_rad = self.initial_roll_rad + self.compute_roll_rad(scenario, at_s)
        rotation = make_rotation_matrix((0, 0, 1), self.heading_rad) @ make_rotation_matrix((1, 0, 0), roll_rad)
        height_mm = self.elevation_mm - float((self.surface_points_mm @ rotation[2]).min())
        if scenario.has_rollers:
            roller_radius_mm = ROLLERS.diameter_mm / 2
            height_mm = (
                max((roller_radius_mm + self.radius_mm) ** 2 - (ROLLERS.pitch_mm / 2) ** 2, 0) ** 0.5 - roller_radius_mm
            )
        return rotation, np.r_[self.compute_origin_mm(scenario, at_s), height_mm]

    def compute_bounding_box_mm(self, scenario: Scenario, at_s: float) -> tuple[Array, Array]:
        """Return the centre and size of the object's axis-aligned bounding box in the belt plane."""
        rotation, origin_mm = self.compute_pose(scenario, at_s)
        projected_points_mm = self.surface_points_mm @ rotation[:2].T
        centre_mm = origin_mm[:2] + (projected_points_mm.min(axis=0) + projected_points_mm.max(axis=0)) / 2
        return centre_mm, np.ptp(projected_points_mm, axis=0)


def generate_objects(
    scenario: Scenario, object_count: int, rng: Generator
) -> Iterator[tuple[Trajectory, SyntheticObject]]:
    """Yield `object_count` objects in approximate order of arrival. Only objects in a pile intersect."""
    spacing_mm = scenario.speed_mm_s / scenario.tubers_per_s
    recent_trajectories: deque[Trajectory] = deque(maxlen=40)
    belt_offset_mm = float(FEED_X_MM)
    remaining_pile_count = 0
    for _ in range(object_count):
        grade = str(rng.choice(CLASSES[1:])) if rng.random() < scenario.defect_fraction else NORMAL
        length_mm = np.interp(rng.beta(2, 2), (0, 1), scenario.length_range_mm)
        synthetic_object = make_synthetic_object(
            sample_object_kind(grade, rng), length_mm, rng, variety=str(rng.choice(scenario.varieties))
        )
        if remaining_pile_count:
            trajectory = _sample_piled_trajectory(recent_trajectories[-1], synthetic_object, rng)
            remaining_pile_count -= 1
        else:
            belt_offset_mm -= spacing_mm * rng.uniform(0.3, 1.7)
            while not _is_collision_free(
                trajectory := _sample_trajectory(scenario, synthetic_object, belt_offset_mm, rng), recent_trajectories
            ):
                belt_offset_mm -= 0.5
            if rng.random() < scenario.pile_fraction:
                trajectory = replace(trajectory, is_piled=True)
                remaining_pile_count = int(rng.integers(3, 7))
        recent_trajectories.append(trajectory)
        yield trajectory, synthetic_object


def _sample_trajectory(
    scenario: Scenario, synthetic_object: SyntheticObject, belt_offset_mm: float, rng: Generator
) -> Trajectory:
    edge_margin_mm = synthetic_object.size_mm[0] / 2 + 3
    fed_at_s = (FEED_X_MM - belt_offset_mm) / (ACTUAL_SPEED_RATIO * scenario.speed_mm_s)
    y_mm = rng.uniform(edge_margin_mm, BELT_WIDTH_MM - edge_margin_mm)
    heading_rad = rng.uniform(0, 2 * np.pi)
    trajectory = Trajectory(
        kind=synthetic_object.kind,
        grade=synthetic_object.grade,
        surface_points_mm=synthetic_object.surface_points_mm.astype(np.float32),
        belt_offset_mm=belt_offset_mm,
        y_mm=y_mm,
        heading_rad=heading_rad,
        fed_at_s=fed_at_s,
    )
    if scenario.has_rollers:  # the object aligns with a roller gap, at a random roll angle
        gap_offset_mm = round(belt_offset_mm / ROLLERS.pitch_mm) * ROLLERS.pitch_mm
        return replace(
            trajectory,
            belt_offset_mm=gap_offset_mm,
            heading_rad=np.pi / 2 + rng.normal(0, 0.08),
            initial_roll_rad=heading_rad,
        )
    if rng.random() >= scenario.rolling_fraction:
        return trajectory
    azimuth_rad = rng.choice([0, np.pi]) + rng.normal(0, 0.3)
    speed_mm_s = rng.uniform(*SLIP_SPEED_RANGE_MM_S)
    slip_velocity_mm_s = (speed_mm_s * np.cos(azimuth_rad), speed_mm_s * np.sin(azimuth_rad))
    is_rolling = rng.random() < 0.5
    heading_rad = azimuth_rad + np.pi / 2 if is_rolling else heading_rad
    trajectory = replace(
        trajectory,
        heading_rad=heading_rad,
        slip_velocity_mm_s=slip_velocity_mm_s,
        slip_time_constant_s=rng.uniform(*SLIP_TIME_CONSTANT_RANGE_S),
        is_rolling=is_rolling,
    )
    # Choose the initial roll so that the side with the defect faces up at some x in CAMERA_X_RANGE_MM.
    defect_up_at_s = fed_at_s + (rng.uniform(*CAMERA_X_RANGE_MM) - FEED_X_MM) / (
        ACTUAL_SPEED_RATIO * scenario.speed_mm_s + slip_velocity_mm_s[0]
    )
    return replace(trajectory, initial_roll_rad=-trajectory.compute_roll_rad(scenario, defect_up_at_s))


def _sample_piled_trajectory(
    base_trajectory: Trajectory, synthetic_object: SyntheticObject, rng: Generator
) -> Trajectory:
    azimuth_rad = rng.uniform(0, 2 * np.pi)
    distance_mm = synthetic_object.size_mm[1] * rng.uniform(0.3, 0.55)
    return replace(
        base_trajectory,
        kind=synthetic_object.kind,
        grade=synthetic_object.grade,
        surface_points_mm=synthetic_object.surface_points_mm.astype(np.float32),
        belt_offset_mm=base_trajectory.belt_offset_mm + distance_mm * np.cos(azimuth_rad),
        y_mm=float(np.clip(base_trajectory.y_mm + distance_mm * np.sin(azimuth_rad), 40, BELT_WIDTH_MM - 40)),
        heading_rad=rng.uniform(0, 2 * np.pi),
        elevation_mm=base_trajectory.elevation_mm + 8,
    )


def _is_collision_free(trajectory: Trajectory, others: deque[Trajectory]) -> bool:
    """Whether `trajectory` stays on the belt and clear of `others` for 2 s, with each object modelled as 3 discs."""
    times_s = trajectory.fed_at_s + np.linspace(0, 2, 14)

    def compute_discs(disc_trajectory: Trajectory) -> tuple[Array, float]:
        length_mm, width_mm, _ = np.ptp(disc_trajectory.surface_points_mm, axis=0)
        long_axis = (np.cos(disc_trajectory.heading_rad), np.sin(disc_trajectory.heading_rad))
        disc_offsets_mm = np.outer([-0.5, 0, 0.5], long_axis) * max(length_mm - width_mm, 0)
        start_mm = np.array([disc_trajectory.belt_offset_mm, disc_trajectory.y_mm])
        return (disc_trajectory.compute_slip_mm(times_s) + start_mm)[:, None] + disc_offsets_mm, width_mm / 2

    centres_mm, radius_mm = compute_discs(trajectory)
    if centres_mm[..., 1].min() < radius_mm or centres_mm[..., 1].max() > BELT_WIDTH_MM - radius_mm:
        return False
    return all(
        np.linalg.norm(centres_mm[:, :, None] - other_centres_mm[:, None], axis=3).min() >= radius_mm + other_radius_mm
        for other_centres_mm, other_radius_mm in map(compute_discs, others)
    )
