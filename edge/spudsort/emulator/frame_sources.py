"""Endless real-time frame sources for the emulated conveyor."""

import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import cv2
import numpy as np

from spudsort.cameras.base import Frame
from spudsort.config.site import Site
from spudsort.emulator.camera_renderer import BELT_TEXTURE_LENGTH_MM, CameraRenderer, generate_belt_loop_texture
from spudsort.emulator.conveyor import EmulatedConveyor
from spudsort.emulator.layout import (
    FEED_X_MM,
    FRAME_SIZE_PX,
    ROLLERS,
    build_scenario_site,
    compute_belt_speed_mm_s,
    compute_belt_travel_mm,
)
from spudsort.emulator.scenarios import SCENARIOS, Scenario
from spudsort.emulator.trajectories import generate_objects

CLIP_LENGTH_IN_BELTS = 2
MAX_CLIP_DURATION_S = 60
MAX_FRAME_GAP_S = 0.09


class LoopingClip:
    """A pre-rendered, periodic clip of `scenario`, because rendering a full belt is slower than real time.

    `on_progress` receives the fraction of frames rendered.
    """

    def __init__(self, scenario: Scenario, seed: int, on_progress: Callable[[float], None]) -> None:
        self.site = build_scenario_site(scenario)
        rng = np.random.default_rng(seed)
        belt_texture = generate_belt_loop_texture(scenario, rng)
        renderer = CameraRenderer(
            self.site.geometry, FRAME_SIZE_PX, belt_texture, has_rollers=scenario.has_rollers, rng=rng
        )
        length_mm = (
            CLIP_LENGTH_IN_BELTS * BELT_TEXTURE_LENGTH_MM // ROLLERS.pitch_mm * ROLLERS.pitch_mm
            if scenario.has_rollers
            else CLIP_LENGTH_IN_BELTS * BELT_TEXTURE_LENGTH_MM
        )
        times_s = np.linspace(0, MAX_CLIP_DURATION_S, 1000)
        period_s = float(np.interp(length_mm, compute_belt_travel_mm(scenario, times_s), times_s))
        min_offset_mm = FEED_X_MM - length_mm + scenario.length_range_mm[1]
        objects = list(
            itertools.takewhile(
                lambda pair: pair[0].belt_offset_mm > min_offset_mm, generate_objects(scenario, 10**6, rng)
            )
        )
        # A second copy, one period ahead, makes the last frame continue into the first.
        objects += [
            (
                replace(
                    trajectory,
                    belt_offset_mm=trajectory.belt_offset_mm + length_mm,
                    fed_at_s=trajectory.fed_at_s - period_s,
                ),
                synthetic_object,
            )
            for trajectory, synthetic_object in objects
        ]
        self._jpegs = []
        frame_count = round(period_s * self.site.camera.fps)
        for at_s in np.linspace(0, period_s, frame_count, endpoint=False):
            nearby_objects = [
                (trajectory, synthetic_object)
                for trajectory, synthetic_object in objects
                if abs(trajectory.compute_origin_mm(scenario, at_s)[0]) < -FEED_X_MM
            ]
            posed_objects = [
                (synthetic_object, *trajectory.compute_pose(scenario, at_s))
                for trajectory, synthetic_object in nearby_objects
            ]
            image = renderer.render_frame(
                float(compute_belt_travel_mm(scenario, at_s)), compute_belt_speed_mm_s(scenario, at_s), posed_objects
            )
            self._jpegs.append(cv2.imencode(".jpg", image)[1])
            on_progress(len(self._jpegs) / frame_count)

    def iter_frames(self, origin_s: float) -> Iterator[Frame]:
        """Yield frames endlessly, skipping overdue frames. `origin_s` is the monotonic time of frame 0."""
        for frame_index, jpeg in enumerate(itertools.cycle(self._jpegs)):
            at_s = frame_index / self.site.camera.fps
            if origin_s + at_s > time.monotonic() and (image := cv2.imdecode(jpeg, cv2.IMREAD_COLOR)) is not None:
                yield Frame(image, at_s)


def iter_emulated_frames(site: Site, origin_s: float) -> Iterator[Frame]:
    """Render an endless conveyor through the camera of `site`. `origin_s` is the monotonic time of frame 0.

    Overdue frames are dropped. If the gap would exceed `MAX_FRAME_GAP_S`, the conveyor slows down instead.
    """
    conveyor = EmulatedConveyor(replace(SCENARIOS[site.camera.scene], speed_mm_s=site.belt.speed_mm_s), 10**12, 0, site)
    total_delay_s = 0.0
    last_rendered_at_s = 0.0
    for at_s in conveyor.iter_exposure_times():
        conveyor.trajectories.clear()
        lag_s = time.monotonic() - (origin_s + total_delay_s + at_s)
        if lag_s < 0 or at_s - last_rendered_at_s >= MAX_FRAME_GAP_S:
            total_delay_s += max(lag_s, 0)
            last_rendered_at_s = at_s
            yield Frame(conveyor.render_frame(at_s), at_s + total_delay_s)
