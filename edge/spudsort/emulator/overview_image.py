"""A top-down image of the emulated conveyor, annotated with each tuber's verdict and the open valves."""

import cv2
import numpy as np

from spudsort.arrays import Image
from spudsort.emulator.camera_renderer import CameraRenderer, PosedObject
from spudsort.emulator.conveyor import EmulatedConveyor
from spudsort.emulator.layout import BELT_WIDTH_MM, build_camera_geometry, compute_belt_travel_mm
from spudsort.emulator.object_factory import SyntheticObject
from spudsort.emulator.scoring import MIN_EJECTED_COVERAGE, EmulatedBank, match_tubers
from spudsort.emulator.trajectories import Trajectory
from spudsort.media import drawing
from spudsort.replay_runner import ReplayRunner

OVERVIEW_SIZE_PX = (1600, 800)
PX_PER_MM = 1.2
EJECTION_DISPLAY_S = 0.03  # an ejected object and its open valve stay in the image for this long


def render_overview(
    conveyor: EmulatedConveyor,
    active_objects: list[tuple[Trajectory, SyntheticObject]],
    at_s: float,
    runner: ReplayRunner,
) -> Image:
    """Render `active_objects`, the objects on `conveyor` at `at_s`. `runner` must have run past `at_s`."""
    scenario = conveyor.scenario
    site = conveyor.site
    bank = EmulatedBank(scenario, site, runner.pulses)
    bank_x_mm = site.ejectors[0].x_mm
    geometry = build_camera_geometry(
        bank_x_mm + 200 - OVERVIEW_SIZE_PX[0] / PX_PER_MM / 2, 5000, 0, OVERVIEW_SIZE_PX, PX_PER_MM, 0
    )
    renderer = CameraRenderer(
        geometry,
        OVERVIEW_SIZE_PX,
        conveyor.belt_texture,
        has_rollers=scenario.has_rollers,
        rng=np.random.default_rng(0),
    )

    def is_ejected(trajectory: Trajectory) -> bool:
        return (
            bank.compute_core_crossing(trajectory)[0].max() + EJECTION_DISPLAY_S < at_s
            and bank.compute_core_coverage(trajectory) >= MIN_EJECTED_COVERAGE
        )

    active_objects = [
        (trajectory, synthetic_object) for trajectory, synthetic_object in active_objects if not is_ejected(trajectory)
    ]
    posed_objects: list[PosedObject] = [
        (synthetic_object, *trajectory.compute_pose(scenario, at_s)) for trajectory, synthetic_object in active_objects
    ]
    image = renderer.render_frame(float(compute_belt_travel_mm(scenario, at_s)), 0, posed_objects)

    region = runner.sorter.region
    region_corners_px = renderer.model.project_points(
        drawing.get_box_corners(region.start_mm, 0, region.end_mm, BELT_WIDTH_MM), 0
    ).astype(np.int32)
    cv2.polylines(image, [region_corners_px], True, (235, 235, 235), 1, cv2.LINE_AA)
    open_pins = {pulse.pin for pulse in runner.pulses if pulse.on_s <= at_s <= pulse.off_s + EJECTION_DISPLAY_S}
    for ejector in site.ejectors:
        drawing.draw_ejector(image, renderer.model, ejector, is_open=ejector.pin in open_pins)

    trajectories = [trajectory for trajectory, _ in active_objects]
    for index, tuber in match_tubers(scenario, trajectories, runner.tubers).items():
        centre_mm, size_mm = trajectories[index].compute_bounding_box_mm(scenario, at_s)
        if centre_mm[0] - size_mm[0] / 2 > region.start_mm:
            box_mm = drawing.get_box_corners(*(centre_mm - size_mm / 2 - 2), *(centre_mm + size_mm / 2 + 2))
            drawing.draw_contour(image, renderer.model.project_points(box_mm, region.rectifier.z_mm), tuber.verdict)
    bank_x_px = int(renderer.model.project_points(np.array([bank_x_mm, 0]), 0)[0])
    for text, x_px in (("camera's view", int(region_corners_px[0, 0])), ("ejectors", bank_x_px - 45)):
        drawing.draw_label(image, text, (x_px, 34), (40, 40, 40), 0.7)
    return image
