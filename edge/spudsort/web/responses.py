"""Build the JSON responses of the operator page's API. The keys are read by the modules in static/."""

import secrets
import time
from collections import Counter
from dataclasses import asdict
from typing import Any

from spudsort.daemon.model_registry import SITE_MODEL_NAME
from spudsort.daemon.operator_settings import OperatorSettings
from spudsort.daemon.runtime_stats import get_status
from spudsort.grading.recipe import Recipe, Verdict
from spudsort.labels import UNNAMED
from spudsort.records.value_types import SIZE_BAND_MM, get_main_reason, get_size_band_mm
from spudsort.sorting.sorter import GradedTuber
from spudsort.web.context import WebContext

RUN_ID = secrets.token_hex(4)  # qualifies tuber IDs, which restart with each process
MAX_TUBER_CARDS = 6
MAX_PREVIEW_CARDS = 12
DEFAULT_SIZE_RANGE_MM = 30, 75  # always included, so that the histogram's axis is stable
TONNES_H_PER_G_S = 3600 / 1e6


def build_machine_info(context: WebContext) -> dict[str, Any]:
    """Return the live view's size and the valve layout, which the page fetches once per daemon run."""
    width_mm = context.site.belt.width_mm
    ejectors = sorted(context.site.ejectors, key=lambda ejector: (ejector.x_mm, ejector.y_mm))
    return {
        "picture_px": context.live_view.size_px,
        "valves": [
            {"pin": ejector.pin, "bank": ejector.bank, "lane": [y_mm / width_mm for y_mm in ejector.y_mm]}
            for ejector in ejectors
        ],
    }


def build_dashboard(context: WebContext) -> dict[str, Any]:
    """Return the status that the page polls: state, faults, throughput and statistics of the recent tubers."""
    stats = context.stats
    settings = context.store.settings
    tubers = context.recent_tubers.get_tubers()
    tubers_per_s, grams_per_s = context.recent_tubers.get_throughput(time.monotonic())
    reason_counts = Counter(get_main_reason(tuber.verdict) for tuber in tubers if tuber.verdict.reject)
    named_lot = settings.operator_settings.lot
    return get_status(stats) | {
        "run": RUN_ID,
        "teaching": context.teaching_session.is_active,
        "varieties": list(settings.operator_settings.varieties),
        "paused": context.store.pause_flag.is_paused,
        "notices": [*context.store.notices, *filter(None, [context.recorder.notice])],
        "source": settings.grading_config.source,
        "recipe": settings.grading_config.recipe,
        "adjusted": dict(settings.grading_config.sensitivity_overrides),
        "lot": asdict(named_lot) if named_lot else None,
        "tubers_per_s": round(tubers_per_s, 1),
        "tonnes_per_h": round(grams_per_s * TONNES_H_PER_G_S, 2),
        "recent": len(tubers),
        "reasons": reason_counts.most_common(),
        "band_mm": SIZE_BAND_MM,
        "sizes": _build_size_histogram(tubers),
        "rejects": [
            _build_tuber_card(tuber, tuber.verdict) for tuber in context.recent_tubers.get_rejects()[:MAX_TUBER_CARDS]
        ],
        "shots": stats.pulse_counts,
        "dead_pins": sorted(settings.operator_settings.dead_pins),
        "late": stats.late_count,
        "unreached": stats.unreached_count,
        "temperature_c": stats.temperature_c,
    }


def build_recipe_status(context: WebContext) -> dict[str, Any]:
    settings = context.store.settings
    return {
        "recipes": list(context.resolver.list_recipes()),
        "lot_only": settings.operator_settings.lot_variety is not None,
        "recipe": settings.grading_config.recipe,
        "model": settings.grading_config.model,
        "defects": [
            {
                "name": name,
                "value": settings.recipe.get_sensitivity(name),
                "written": settings.base_recipe.get_sensitivity(name),
            }
            for name in settings.prepared_model.model.defects
        ],
    }


def build_teaching_status(context: WebContext) -> dict[str, Any]:
    settings = context.store.settings
    recent_tubers = context.recent_tubers
    kept_tubers = [tuber for tuber in recent_tubers.get_tubers() if not tuber.verdict.reject]
    return context.teaching_session.get_status() | {
        "models": context.resolver.registry.describe_models(settings.operator_settings),
        "rollback": _describe_rollback(settings.operator_settings),
        "defects": [name for name in settings.prepared_model.model.defects if name != UNNAMED],
        "kept": [_build_tuber_card(tuber, tuber.verdict) for tuber in kept_tubers[:MAX_TUBER_CARDS]],
        "rejects": [_build_tuber_card(tuber, tuber.verdict) for tuber in recent_tubers.get_rejects()[:MAX_TUBER_CARDS]],
    }


def build_recipe_preview(tubers: list[GradedTuber], active_recipe: Recipe, trial_recipe: Recipe) -> dict[str, Any]:
    """Compare the verdicts of `active_recipe` and `trial_recipe` on `tubers`."""
    verdicts = [
        (tuber, active_recipe.grade_evidence(tuber.evidence), trial_recipe.grade_evidence(tuber.evidence))
        for tuber in tubers
    ]
    newly_rejected = [
        _build_tuber_card(tuber, trial_verdict)
        for tuber, active_verdict, trial_verdict in verdicts
        if trial_verdict.reject and not active_verdict.reject
    ]
    newly_kept = [
        _build_tuber_card(tuber, active_verdict)
        for tuber, active_verdict, trial_verdict in verdicts
        if active_verdict.reject and not trial_verdict.reject
    ]
    return {
        "tubers": len(tubers),
        "rejected_now": sum(active_verdict.reject for _, active_verdict, _ in verdicts),
        "rejected_then": sum(trial_verdict.reject for _, _, trial_verdict in verdicts),
        "newly_rejected": {"count": len(newly_rejected), "tubers": newly_rejected[:MAX_PREVIEW_CARDS]},
        "newly_kept": {"count": len(newly_kept), "tubers": newly_kept[:MAX_PREVIEW_CARDS]},
    }


def _describe_rollback(operator_settings: OperatorSettings) -> dict[str, str | None] | None:
    if (index := operator_settings.find_rollback_index()) is None:
        return None
    entry = operator_settings.history[index]
    return {"model": operator_settings.get_rollback_model(entry) or SITE_MODEL_NAME, "variety": entry.variety}


def _build_tuber_card(tuber: GradedTuber, verdict: Verdict) -> dict[str, Any]:
    image_url = None if tuber.image is None else f"/api/tubers/{RUN_ID}/{tuber.tuber_id}.jpg"
    return {
        "run": RUN_ID,
        "number": tuber.tuber_id,
        "reasons": verdict.reasons or (verdict.grade,),
        "picture": image_url,
    }


def _build_size_histogram(tubers: list[GradedTuber]) -> list[tuple[int, int, int]]:
    """Return (lower bound in mm, kept count, reject count) for each size band, in ascending order."""
    counts = Counter((get_size_band_mm(tuber.evidence.mesh_mm), tuber.verdict.reject) for tuber in tubers)
    bands_mm = [*DEFAULT_SIZE_RANGE_MM, *(band_mm for band_mm, _ in counts)]
    all_bands_mm = range(min(bands_mm), max(bands_mm) + 1, SIZE_BAND_MM)
    return [(band_mm, counts[band_mm, False], counts[band_mm, True]) for band_mm in all_bands_mm]
