"""Sort a recorded video."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import cv2

from spudsort.arrays import Image
from spudsort.contact_sheet import ContactSheet
from spudsort.errors import InputError
from spudsort.grading.recipe import Recipe
from spudsort.grading.recipe_loader import load_recipe
from spudsort.inference.model import load_model, load_site_model
from spudsort.media.drawing import REJECTED_BGR, draw_contour, draw_label
from spudsort.media.images import write_photo
from spudsort.media.video import Video
from spudsort.media.video_encoder import CODECS, open_timestamped_writer
from spudsort.replay_runner import ReplayRunner
from spudsort.site_estimation import EstimatedSite, estimate_site
from spudsort.site_loader import load_site_for_video, validate_frame_rate
from spudsort.sorting.fate import Fate
from spudsort.sorting.sorter import GradedTuber, StageTimer

CONTACT_SHEET_SUFFIXES = (".jpg", ".jpeg", ".png")


def create_runner(
    video: Video,
    site_file: Path,
    model_directory: Path | None,
    thread_count: int,
    stage_timer: StageTimer = nullcontext,
    recipe_file: Path | None = None,
) -> ReplayRunner:
    """Build a runner for `video` from `site_file`. `model_directory` and `recipe_file` override the site's values."""
    site = load_site_for_video(site_file, video)
    site = site.model_copy(update={"recipe": recipe_file or site.recipe})
    return ReplayRunner(site, load_site_model(site, model_directory, thread_count), stage_timer)


def create_runner_without_site(
    video: Video,
    view_width_mm: float,
    *,
    has_rollers: bool,
    model_directory: Path | None,
    thread_count: int,
    recipe_file: Path | None,
) -> tuple[ReplayRunner, EstimatedSite]:
    """Build a runner for a site that is estimated from `video` and `view_width_mm`."""
    validate_frame_rate(video)
    cv2.setNumThreads(thread_count)
    model = load_model(model_directory, thread_count)
    banks = _list_banks(load_recipe(recipe_file, model.defects, None))
    estimate = estimate_site(video, model.detector, view_width_mm, has_rollers=has_rollers, banks=banks)
    return ReplayRunner(estimate.site.model_copy(update={"recipe": recipe_file}), model), estimate


def check_output_paths(video: Video, annotated_path: Path | None, contact_sheet_path: Path | None) -> None:
    """Reject unusable output names before any time is spent on the video."""
    for path, suffixes in ((annotated_path, CODECS), (contact_sheet_path, CONTACT_SHEET_SUFFIXES)):
        if path is None:
            continue
        if path.exists() and path.samefile(video.path):
            raise InputError(f"{path}: is the video being read. Give the output another name.")
        if path.suffix.lower() not in suffixes:
            raise InputError(f"{path}: cannot be written in that format. End the name with {' or '.join(suffixes)}.")
        if path.is_dir():
            raise InputError(f"{path}: is a directory. Give the name of a file.")


def replay_video(
    video: Video,
    runner: ReplayRunner,
    annotated_path: Path | None = None,
    on_progress: Callable[[float], None] = lambda _: None,
    *,
    contact_sheet_path: Path | None = None,
    show_valves: bool = True,
) -> float:
    """Process every frame of `video` with `runner`, write the requested files, and return the duration in seconds."""
    contact_sheet = ContactSheet()
    if contact_sheet_path:
        runner.on_tuber = contact_sheet.add_tuber
    first_frame_at_s = None
    elapsed_s = 0.0
    writer = open_timestamped_writer(annotated_path, video.fps, video.size_px) if annotated_path else nullcontext()
    with writer as write_frame:
        for frame in video.iter_frames():
            first_frame_at_s = frame.exposed_at_s if first_frame_at_s is None else first_frame_at_s
            elapsed_s = frame.exposed_at_s - first_frame_at_s
            runner.process_frame(frame.image, frame.exposed_at_s, frame.encoder_count)
            if write_frame:
                write_frame(annotate_frame(frame.image, runner, show_valves=show_valves), elapsed_s)
            on_progress(elapsed_s * video.fps / video.estimated_frame_count)
    runner.finish_replay()
    if contact_sheet_path:
        contact_sheet.crop_missing_images(video.iter_frames, runner.sorter.camera)
        write_photo(contact_sheet_path, contact_sheet.render_image())
    return elapsed_s + 1 / video.fps


def check_result(video: Video, runner: ReplayRunner, site_file: Path | None) -> None:
    """Raise `InputError` if the results of a finished `runner` are incomplete, or come from a reversed x axis."""
    error_messages = [video.error_message] if video.error_message else []
    travel_mm = runner.belt_state.position_mm
    if travel_mm < 0 and any(fault.name == "belt_reversed" for fault in runner.faults):
        if site_file:
            error_messages.append(
                f"{site_file}: geometry.points has its x axis against the belt, which travels {travel_mm:.0f} mm in "
                f"{video.path}. x must increase downstream: negate the x of each point's mm and of geometry.camera_mm, "
                "or run: spudsort-calibrate geometry"
            )
        else:
            error_messages.append(
                f"{video.path}: the belt travels mostly against the direction in which it starts. "
                "Trim the video to the part in which the belt runs forwards."
            )
    if error_messages:
        raise InputError("\n".join(error_messages))


def _list_banks(recipe: Recipe) -> list[str]:
    banks = {rule.bank for rule in (recipe.default_rule, *recipe.rules.values())}
    return sorted(
        banks | {recipe.undersize.bank, recipe.oversize.bank, recipe.uninspected_bank or recipe.default_rule.bank}
    )


def serialize_tubers(tubers: Iterable[GradedTuber], origin_s: float = 0) -> list[dict[str, Any]]:
    """Convert `tubers` to their `--json` form, with times relative to `origin_s`."""
    return [
        {
            "t_s": round(tuber.motion.at_s - origin_s, 5),
            "x_mm": round(tuber.x_mm, 1),
            "y_mm": round(tuber.motion.y_mm, 1),
            "length_mm": round(tuber.evidence.length_mm, 1),
            "width_mm": round(tuber.evidence.width_mm, 1),
            "mesh_mm": round(tuber.evidence.mesh_mm, 1),
            "weight_g": round(tuber.evidence.weight_g),
            "solidity": round(tuber.evidence.solidity, 3),
            "grade": tuber.verdict.grade,
            "reasons": tuber.verdict.reasons,
            "bank": tuber.verdict.bank,
            "score": round(tuber.verdict.score, 3),
            "chances": {
                name: round(probability, 3)
                for name, probability in tuber.evidence.probabilities.items()
                if probability >= 0.005
            },
            "skin_pct": {name: round(100 * fraction, 1) for name, fraction in tuber.evidence.area_fractions.items()},
            "serious": tuber.evidence.serious_defects,
            "views": tuber.evidence.observation_count,
            "faces": tuber.evidence.inspection_count,
            "ejected": tuber.fate is Fate.EJECTED,
            "late": tuber.fate is Fate.LATE,
            "unreached": tuber.fate is Fate.UNREACHED,
        }
        for tuber in tubers
    ]


def serialize_result(runner: ReplayRunner, estimate: EstimatedSite | None = None) -> dict[str, Any]:
    """Build the `replay --json` output from a finished `runner`. `estimate` adds the `motion` key."""
    result: dict[str, Any] = {
        "tubers": serialize_tubers(runner.tubers),
        "pulses": [{"pin": pulse.pin, "on_s": pulse.on_s, "off_s": pulse.off_s} for pulse in runner.pulses],
        "cpu_s": round(runner.cpu_s, 4),
        "frames": runner.frame_count,
        "travel_mm": round(runner.belt_state.position_mm, 1),
        "uninspected": runner.uninspected_count,
        "unseen_mm": round(runner.unobserved_mm, 1),
        "late": runner.late_count,
        "unfired_shots": runner.unfired_shot_count,
        "faults": [fault._asdict() for fault in runner.faults],
    }
    if estimate:
        result["motion"] = {
            "direction": estimate.direction,
            "skew_deg": round(estimate.skew_deg, 1),
            "speed_mm_s": round(estimate.site.belt.speed_mm_s, 1),
            "source": estimate.motion_source,
        }
    return result


def annotate_frame(frame: Image, runner: ReplayRunner, *, show_valves: bool = True) -> Image:
    """Return a copy of `frame` with the tubers outlined and, if `show_valves`, an indicator for each valve."""
    image = frame.copy()
    for overlay in runner.sorter.get_overlays():
        draw_contour(image, overlay.contour_px, overlay.verdict)
    counters = f"{len(runner.tubers)} tubers"
    if show_valves:
        counters += f"  {len(runner.pulses)} pulses"
        ejectors = runner.sorter.site.ejectors
        open_pins = runner.get_recently_open_pins()
        spacing_px = image.shape[1] // len(ejectors)
        for index, ejector in enumerate(ejectors):
            bgr = REJECTED_BGR if ejector.pin in open_pins else (60, 60, 60)
            draw_label(image, f"{ejector.pin:2d}", (index * spacing_px, len(image)), bgr)
    status = f"{runner.belt_state.at_s:.2f} s  {counters}  {runner.belt_state.speed_mm_s:.0f} mm/s"
    draw_label(image, status, (0, 0), (40, 40, 40), 0.6 * max(max(image.shape) / 1280, 1))
    return image
