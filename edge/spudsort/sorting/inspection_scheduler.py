"""Schedule the inspections of each track, and run the inspector.

A non-rotating tuber is inspected directly below the camera, and a rotating tuber after every quarter rotation. An
unscheduled inspection runs when the detector indicates a defect that no inspection has shown.
"""

import math

import cv2
import numpy as np

from spudsort.arrays import Array, Image
from spudsort.config.site import THICKNESS_PER_WIDTH, Site
from spudsort.geometry.camera_model import CameraModel
from spudsort.grading.recipe import PILE_OVERLAP_FRACTION
from spudsort.inference.inspector import Inspector, InspectorOutput
from spudsort.tracking.track import Track
from spudsort.valves.shot import BeltState
from spudsort.vision import tuber_size
from spudsort.vision.crop import UNIT_SQUARE, crop_square, normalize_crop_points
from spudsort.vision.detection_region import DetectionRegion
from spudsort.vision.elongated import plan_skin_crop
from spudsort.vision.flat_field import FlatFieldCorrection
from spudsort.vision.inspection import Inspection

MAX_STILL_INSPECTION_COUNT = 2
MAX_ROTATING_INSPECTION_COUNT = 4
MAX_EMPTY_CROP_COUNT = 2  # consecutive crops without a tuber, after which a track is no longer inspected
BORDERLINE_MARGIN = 1.5  # a defect margin within this many log-odds of zero triggers a second inspection
MIN_REINSPECTION_DISTANCE_MM = 40


class InspectionScheduler:
    def __init__(self, site: Site, camera: CameraModel, region: DetectionRegion, inspector: Inspector) -> None:
        self._belt_config = site.belt
        self._camera = camera
        self._region = region
        self._inspector = inspector
        self._correction = FlatFieldCorrection(site)
        self._frame_period_s = 1 / site.camera.fps

    def should_inspect(self, track: Track, belt: BeltState, *, is_last_frame: bool, is_budget_reduced: bool) -> bool:
        """Whether to inspect `track` in the current frame. `is_last_frame` is true if no later frame can be used."""
        inspections = track.inspections
        if is_budget_reduced:
            max_scheduled_count = 1
        else:
            max_scheduled_count = MAX_ROTATING_INSPECTION_COUNT if track.is_rotating else MAX_STILL_INSPECTION_COUNT
        max_count = max_scheduled_count + (track.is_rotating and not is_budget_reduced)
        if track.empty_crop_count >= MAX_EMPTY_CROP_COUNT or len(inspections) >= max_count:
            return False
        if is_last_frame and not inspections:
            return True
        x_mm = track.motion.predict_position_mm(belt)[0]
        if not self._region.contains_box(x_mm, track.observation.along_mm):
            return False
        is_observed_in_frame = track.observed_belt_state.at_s == belt.at_s
        if track.empty_crop_count:
            return is_observed_in_frame
        travel_mm = x_mm - track.inspected_at_mm
        has_unconfirmed_defect = (
            is_observed_in_frame
            and track.summary.last_margin > 0
            and all(inspection.output.defect_margin < 0 for inspection in inspections)
        )
        can_reinspect = travel_mm > MIN_REINSPECTION_DISTANCE_MM
        if has_unconfirmed_defect and can_reinspect and (track.is_rotating or not inspections):
            return True
        if track.is_rotating:
            return len(inspections) < max_scheduled_count and travel_mm >= self._compute_spacing_mm(track, belt)
        has_reached_camera = x_mm >= self._camera.position_mm[0]
        if not inspections:
            return has_reached_camera
        return has_reached_camera and can_reinspect and abs(inspections[0].output.defect_margin) < BORDERLINE_MARGIN

    def inspect_track(self, frame: Image, track: Track, belt: BeltState) -> None:
        """Append an `Inspection` from `frame` to `track`, or increment `empty_crop_count` if no tuber is found."""
        spec = self._inspector.spec
        observation = track.observation
        centre_mm = np.array(track.motion.predict_position_mm(belt))
        crop_size_mm = spec.margin * max(observation.along_mm, observation.across_mm)
        output = self._inspect_region(frame, centre_mm + crop_size_mm * UNIT_SQUARE, observation.height_mm)
        if output is None:
            track.empty_crop_count += 1
            return
        stretched_output = None
        if (
            track.summary.overlap_fraction <= PILE_OVERLAP_FRACTION
            and (corners := plan_skin_crop(output, spec)) is not None
        ):
            stretched_output = self._inspect_region(frame, centre_mm + crop_size_mm * corners, observation.height_mm)

        camera_mm = self._camera.position_mm
        assumed_depth_mm = camera_mm[2] - observation.height_mm
        contour_mm = crop_size_mm * normalize_crop_points(output.contour_px, spec.side_px)
        ray_slope = (centre_mm - camera_mm[:2]) / assumed_depth_mm
        apparent_width_mm = min(cv2.minAreaRect(contour_mm.astype(np.float32))[1])
        length_mm, width_mm, solidity = tuber_size.measure_contour(
            tuber_size.correct_oblique_contour(contour_mm, ray_slope, THICKNESS_PER_WIDTH * apparent_width_mm)
        )
        # `observation.height_mm` was estimated from the box. The measured width gives a better height, and so scale.
        depth_scale = (camera_mm[2] - self._belt_config.compute_centre_height_mm(width_mm)) / assumed_depth_mm
        inspection = Inspection(
            output=output,
            detector_margin=track.summary.last_margin,
            contour_mm=contour_mm,
            length_mm=depth_scale * length_mm,
            width_mm=depth_scale * width_mm,
            solidity=solidity,
            stretched_output=stretched_output,
        )
        track.inspections.append(inspection)
        track.inspected_at_mm = float(centre_mm[0])
        track.empty_crop_count = 0

    def _inspect_region(self, frame: Image, corners_mm: Array, height_mm: float) -> InspectorOutput | None:
        """Run the inspector on the region of `frame` within `corners_mm`, at `height_mm` above the belt."""
        corners_px = self._camera.project_points(corners_mm, height_mm)
        if not np.isfinite(corners_px).all():
            return None
        crop = crop_square(frame, corners_px, self._inspector.spec.side_px)
        gains = self._correction.compute_gains(corners_px.mean(axis=0))
        return self._inspector.inspect_crop(crop if gains is None else cv2.transform(crop, np.diag(gains)))

    def _compute_spacing_mm(self, track: Track, belt: BeltState) -> float:
        """Return the travel between inspections: a quarter rotation on rollers, at most an even split of the region."""
        visible_travel_mm = self._region.end_mm - self._region.start_mm - track.observation.along_mm
        even_spacing_mm = visible_travel_mm / MAX_ROTATING_INSPECTION_COUNT
        if self._belt_config.rollers is None:
            return even_spacing_mm
        circumference_mm = math.pi * track.observation.width_mm * (1 + THICKNESS_PER_WIDTH) / 2
        quarter_rotation_mm = circumference_mm / 4 / self._belt_config.rollers.turn_ratio
        return min(even_spacing_mm, quarter_rotation_mm - belt.speed_mm_s * self._frame_period_s / 2)
