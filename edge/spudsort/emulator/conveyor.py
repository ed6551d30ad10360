"""An emulated conveyor that moves synthetic objects past the camera and records their ground truth."""

from collections.abc import Iterator

import numpy as np

from spudsort.arrays import Image
from spudsort.config.site import Site
from spudsort.emulator.camera_renderer import CameraRenderer, generate_belt_loop_texture
from spudsort.emulator.layout import (
    FEED_X_MM,
    FRAME_SIZE_PX,
    build_scenario_site,
    compute_belt_speed_mm_s,
    compute_belt_travel_mm,
)
from spudsort.emulator.object_factory import SyntheticObject
from spudsort.emulator.scenarios import Scenario
from spudsort.emulator.trajectories import Trajectory, generate_objects

RUN_OUT_DISTANCE_MM = 250  # an object stays active for this distance past the ejectors


class EmulatedConveyor:
    """Feeds `tuber_count` objects of `scenario`, deterministically for `seed`. `site` defaults to the scenario's."""

    def __init__(self, scenario: Scenario, tuber_count: int, seed: int, site: Site | None = None) -> None:
        self.scenario = scenario
        self.site = site or build_scenario_site(scenario)
        feed_rng, render_rng = (np.random.default_rng([seed, stream_index]) for stream_index in range(2))
        self.belt_texture = generate_belt_loop_texture(scenario, render_rng)
        self.trajectories: list[Trajectory] = []  # of every object fed so far
        self.active_objects: list[tuple[Trajectory, SyntheticObject]] = []
        self._pending_objects = generate_objects(scenario, tuber_count, feed_rng)
        self._camera = CameraRenderer(
            self.site.geometry,
            self.site.camera.size_px or FRAME_SIZE_PX,
            self.belt_texture,
            has_rollers=scenario.has_rollers,
            rng=render_rng,
        )

    def iter_exposure_times(self) -> Iterator[float]:
        """Yield each exposure time after updating `active_objects`, until the last object has passed the ejectors."""
        frame_index = 0
        exit_x_mm = self.site.ejectors[0].x_mm + RUN_OUT_DISTANCE_MM
        next_object = next(self._pending_objects, None)
        while next_object or self.active_objects:
            at_s = frame_index / self.site.camera.fps
            while (
                next_object
                and next_object[0].belt_offset_mm + compute_belt_travel_mm(self.scenario, at_s) > FEED_X_MM - 100
            ):
                self.trajectories.append(next_object[0])
                self.active_objects.append(next_object)
                next_object = next(self._pending_objects, None)
            self.active_objects = [
                pair for pair in self.active_objects if pair[0].compute_origin_mm(self.scenario, at_s)[0] < exit_x_mm
            ]
            yield at_s
            frame_index += 1

    def render_frame(self, at_s: float) -> Image:
        """Render `active_objects` at time `at_s`."""
        posed_objects = [
            (synthetic_object, *trajectory.compute_pose(self.scenario, at_s))
            for trajectory, synthetic_object in self.active_objects
        ]
        return self._camera.render_frame(
            float(compute_belt_travel_mm(self.scenario, at_s)),
            compute_belt_speed_mm_s(self.scenario, at_s),
            posed_objects,
        )

    def iter_frames(self) -> Iterator[tuple[Image, float]]:
        """Yield each frame with its exposure time in seconds."""
        return ((self.render_frame(at_s), at_s) for at_s in self.iter_exposure_times())
