"""Load site.yaml, and validate that the machine which it describes can sort."""

from pathlib import Path

import numpy as np

from spudsort.arrays import Array
from spudsort.config.pin_validation import find_pin_conflicts, find_wiring_errors
from spudsort.config.site import MIN_FPS, Site
from spudsort.config.yaml_loader import ConfigErrors, YamlDocument
from spudsort.errors import InputError
from spudsort.geometry.camera_model import CameraModel
from spudsort.geometry.visible_range import TYPICAL_LENGTH_MM, compute_lead_time_s, compute_visible_range
from spudsort.grading.builtin_recipes import locate_recipe
from spudsort.inference.model_files import locate_model
from spudsort.labels import KEPT
from spudsort.media.video import Video

MIN_POINT_SPREAD_RATIO = 0.05  # of the calibration points' spread along their minor axis to that along their major axis
MAX_POINT_RESIDUAL_MM = 10
MIN_VISIBLE_WIDTH_FRACTION = 0.85
MAX_FLIGHT_MM = 1000
MAX_FRAME_SIZE_RATIO = 1.2  # to the size that is estimated from the geometry
MAX_LANE_GAP_MM = 15
# As fractions of the frame's width and height:
MEASURED_POINT_RANGE = (-0.005, 1.005)
CALCULATED_POINT_RANGE = (-0.25, 1.1)  # the upper limit is tighter, as it also detects frames that are too small
MAX_PRINCIPAL_POINT_OFFSET = 0.02


def load_site(
    path: Path,
    size_px: tuple[int, int] | None = None,
    fps: float | None = None,
    *,
    check_wiring: bool = False,
    base_directory: Path | None = None,
) -> Site:
    """Load and validate the site file at `path`. `size_px` and `fps` are those of the frames, where known.

    `check_wiring` adds the checks that matter only where real pins are driven. Relative paths in the file are resolved
    against `base_directory`, which defaults to the file's directory.
    """
    document = YamlDocument(path)
    site = document.validate_schema(Site)
    document.raise_on_errors(find_pin_conflicts(site))
    if check_wiring:
        document.raise_on_errors(find_wiring_errors(site))
    document.raise_on_errors(_find_ejector_errors(site))
    document.raise_on_errors(_find_flat_field_errors(site))
    camera = build_validated_camera_model(document, site, size_px)
    size_px = (
        size_px
        or site.camera.size_px
        or (camera.estimate_image_size_px() if site.camera.source == "emulator" else None)
    )
    camera_config = site.camera.model_copy(update={"size_px": size_px, "fps": fps or site.camera.fps})
    resolved_paths = {
        "models": site.models and locate_model(site.models, base_directory or path.parent),
        "recipe": site.recipe and locate_recipe(site.recipe, base_directory or path.parent),
    }
    site = site.model_copy(update={"camera": camera_config} | resolved_paths)
    document.raise_on_errors(_find_layout_errors(site, camera, size_px or camera.estimate_image_size_px()))
    return site


def build_validated_camera_model(document: YamlDocument, site: Site, size_px: tuple[int, int] | None) -> CameraModel:
    """Fit the camera model to `site.geometry`, and check it against frames of `size_px`. Errors cite `document`."""
    document.raise_on_errors(_find_calibration_point_errors(site))
    camera = CameraModel(site.geometry)
    if size_px:
        document.raise_on_errors(_find_frame_size_errors(site, camera, size_px))
    document.raise_on_errors(
        _find_points_outside_frame(site, camera, size_px or site.camera.size_px or camera.estimate_image_size_px())
    )
    return camera


def find_uncovered_lanes_mm(site: Site) -> list[tuple[float, float]]:
    """Return each y range of the belt that no ejector covers and that is wider than `MAX_LANE_GAP_MM`."""
    gaps_mm = []
    covered_until_mm = 0.0
    for low_mm, high_mm in [*sorted(ejector.y_mm for ejector in site.ejectors), (site.belt.width_mm,) * 2]:
        if low_mm - covered_until_mm > MAX_LANE_GAP_MM:
            gaps_mm.append((covered_until_mm, low_mm))
        covered_until_mm = max(covered_until_mm, high_mm)
    return gaps_mm


def _find_ejector_errors(site: Site) -> ConfigErrors:
    for index, ejector in enumerate(site.ejectors):
        key_path = ("ejectors", index)
        low_mm, high_mm = ejector.y_mm
        if low_mm >= high_mm:
            yield (*key_path, "y_mm"), f"runs from {low_mm:g} to {high_mm:g}. Give the lane's lower edge first."
        elif high_mm <= 0 or low_mm >= site.belt.width_mm:
            yield (
                (*key_path, "y_mm"),
                f"is off the belt. Measure it from the belt's edge, between 0 and {site.belt.width_mm:g}.",
            )
        if ejector.bank == KEPT:
            yield (*key_path, "bank"), f"is '{KEPT}', which is reserved for the belt's end. Rename the bank."
        if 2 * ejector.open_ms > site.valves.longest_pulse_ms:
            yield (
                (*key_path, "open_ms"),
                f"is {ejector.open_ms:g}, which is over half of valves.longest_pulse_ms, so a pulse would be too short "
                f"to act. Raise valves.longest_pulse_ms to {2 * ejector.open_ms:g} or more.",
            )
        if ejector.x_mm - site.belt.compute_release_x_mm(ejector.x_mm) > MAX_FLIGHT_MM:
            yield (
                (*key_path, "x_mm"),
                f"is over {MAX_FLIGHT_MM} mm past belt.end_mm, the maximum flight distance. Check both values.",
            )


def _find_calibration_point_errors(site: Site) -> ConfigErrors:
    key_path = ("geometry", "points")
    points_px, points_mm = np.array([(point.px, point.mm) for point in site.geometry.points]).transpose(1, 0, 2)
    if _is_collinear(points_px) or _is_collinear(points_mm):
        yield key_path, "are collinear, or all but one are. Use the corners of a large rectangle on the belt."
        return
    camera = CameraModel(site.geometry)
    residuals_mm = np.linalg.norm(camera.to_plane(points_px, 0) - points_mm, axis=1)
    if not np.isfinite(camera.project_points(points_mm, 0)).all():
        yield key_path, "fit no camera pose. Check that each px is paired with its mm, and that no two are swapped."
    elif not residuals_mm.max() <= MAX_POINT_RESIDUAL_MM:
        index = int(np.nan_to_num(residuals_mm, nan=np.inf).argmax())
        yield (
            (*key_path, index),
            f"is {residuals_mm[index]:.0f} mm from its fitted position, over the limit of {MAX_POINT_RESIDUAL_MM} mm. "
            "Measure the points again.",
        )


def _find_flat_field_errors(site: Site) -> ConfigErrors:
    for colour, rows in site.camera.correction or ():
        if len({len(row) for row in rows}) > 1:
            yield ("camera", "correction", colour), "has rows of unequal length. Run: spudsort-calibrate picture"


def _is_collinear(points: Array) -> bool:
    """Return whether all of `points`, or all but one, are nearly collinear, or fewer than four are distinct."""
    points = np.unique(points, axis=0)
    subsets = (np.delete(points, index, axis=0) for index in range(len(points)))
    singular_values = (np.linalg.svd(subset - subset.mean(axis=0), compute_uv=False) for subset in subsets)
    return len(points) < 4 or any(minor <= MIN_POINT_SPREAD_RATIO * major for major, minor in singular_values)


def _find_frame_size_errors(site: Site, camera: CameraModel, size_px: tuple[int, int]) -> ConfigErrors:
    mismatch = "the frames are {}×{}. Record at the size at which geometry.points were measured.".format(*size_px)
    if site.camera.size_px not in (None, size_px):
        yield ("camera", "size_px"), f"is {list(site.camera.size_px or ())}, but {mismatch}"
    estimated_size_px = camera.estimate_image_size_px()
    if site.camera.size_px is None and np.divide(size_px, estimated_size_px).min() > MAX_FRAME_SIZE_RATIO:
        estimate = "implies a frame size of about {}×{}".format(*estimated_size_px)
        yield ("geometry",), f"{estimate}, but {mismatch} If this is that size, set it as camera.size_px."


def _find_points_outside_frame(site: Site, camera: CameraModel, size_px: tuple[int, int]) -> ConfigErrors:
    """Report the first point outside a frame of `size_px`, unless it can have been calculated from a camera pose.

    Calibration projects points onto the belt's edges, which may be outside the frame, and stores geometry.lens with
    them. Calculated points with no lens are recognized by a principal point at the centre of the frame.
    """
    centre_offset = np.abs(camera.principal_point_px / size_px - 0.5).max()
    is_calculated = site.geometry.lens is not None or centre_offset <= MAX_PRINCIPAL_POINT_OFFSET
    low, high = CALCULATED_POINT_RANGE if is_calculated else MEASURED_POINT_RANGE
    for index, point in enumerate(site.geometry.points):
        if not all(low * length <= value <= high * length for value, length in zip(point.px, size_px, strict=True)):
            yield (
                ("geometry", "points", index, "px"),
                f"is {list(point.px)}, outside the frame: the frames are {size_px[0]}×{size_px[1]}. Record at the size "
                "at which the points were measured, or measure them again as [column, row] from the top left.",
            )
            return


def _find_layout_errors(site: Site, camera: CameraModel, size_px: tuple[int, int]) -> ConfigErrors:
    """Check that the field of view covers the belt, and that it is far enough upstream of the ejectors."""
    visible_range = compute_visible_range(site, camera, size_px)
    if visible_range.visible_width_fraction < MIN_VISIBLE_WIDTH_FRACTION:
        yield (
            ("belt", "width_mm"),
            f"is {site.belt.width_mm:g}, but the field of view covers only {visible_range.visible_width_fraction:.0%} "
            f"of that, and the minimum is {MIN_VISIBLE_WIDTH_FRACTION:.0%}. Raise the camera, or check "
            "geometry.points: y runs from 0 at the belt's edge.",
        )
        return
    if visible_range.visible_length_mm < 2 * TYPICAL_LENGTH_MM:
        yield (
            ("geometry",),
            f"shows only {visible_range.visible_length_mm:.0f} mm of belt, and the minimum is "
            f"{2 * TYPICAL_LENGTH_MM} mm. Raise the camera.",
        )
        return
    speed_mm_s = site.belt.speed_mm_s
    for index, ejector in enumerate(site.ejectors):
        min_x_mm = visible_range.start_mm + TYPICAL_LENGTH_MM + speed_mm_s * compute_lead_time_s(site, ejector.open_ms)
        if ejector.x_mm < min_x_mm:
            yield (
                ("ejectors", index, "x_mm"),
                f"is {ejector.x_mm:g}, but at {speed_mm_s:g} mm/s the minimum is {min_x_mm:.0f} mm. "
                "Move the ejectors downstream or the camera upstream, or slow the belt.",
            )
    min_end_mm = visible_range.start_mm + 2 * TYPICAL_LENGTH_MM
    if site.belt.end_mm is not None and site.belt.end_mm < min_end_mm:
        yield (
            ("belt", "end_mm"),
            f"is {site.belt.end_mm:g}, so tubers leave the belt before they are fully in view. The minimum is "
            f"{min_end_mm:.0f} mm. Move the camera upstream.",
        )


def validate_frame_rate(video: Video) -> None:
    if video.fps < MIN_FPS:
        raise InputError(f"{video.path}: has {video.fps:g} frames per second. Record at {MIN_FPS} or more.")


def load_site_for_video(site_file: Path, video: Video) -> Site:
    """Load `site_file` with the size and frame rate of `video`. A video without timestamps takes `camera.fps`."""
    if not video.has_frame_rate:
        camera = YamlDocument(site_file).validate_schema(Site).camera
        if "fps" in camera.model_fields_set:
            video.set_frame_rate(camera.fps)
    validate_frame_rate(video)
    return load_site(site_file, video.size_px, video.fps)
