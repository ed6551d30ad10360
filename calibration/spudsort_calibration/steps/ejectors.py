"""The `ejectors` step: measure the wiring, distance and timing of each bank. Fires only after explicit confirmation."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np

from spudsort.config.site import Ejector
from spudsort.site_loader import MAX_FLIGHT_MM
from spudsort_calibration.prompter import UserAbortError
from spudsort_calibration.site_draft import SiteDraft
from spudsort_calibration.step_context import StepContext, StepResult
from spudsort_calibration.steps.ejector_timing import BankTimingTest
from spudsort_calibration.steps.ejector_wiring import trace_wiring
from spudsort_calibration.valve_trigger import ValveTrigger

DISTANCE_LIMITS_MM = (100, 20_000)
DISTANCE_ORIGIN_TEXT = "from the point directly below the lens"


def run_step(context: StepContext) -> StepResult:
    prompter = context.prompter
    backend = context.backend
    draft = context.draft
    banks = list(dict.fromkeys(ejector.bank for ejector in draft.partial_site.ejectors))
    prompter.run_with_retry(lambda: _ask_bank_distances(context, banks))
    site = draft.load_site()
    prompter.print_warning(
        "The valves are about to fire. Turn the air on, close the guard, and get everyone clear of the nozzles."
    )
    if not prompter.ask_yes_no("go-ahead", "May the valves fire?", default=False):
        raise UserAbortError("Nothing was fired. To authorize firing from a script, add: --answer go-ahead=yes")
    encoder_context = backend.open_encoder(site.valves.chip, site.encoder.pin) if site.encoder else nullcontext()
    with backend.open_valves(site) as valves, encoder_context:
        trigger = ValveTrigger(context, valves)
        for bank in banks:
            pins = [ejector.pin for ejector in _get_bank_ejectors(draft, bank)]
            pin_pairs = zip(pins, trace_wiring(prompter, trigger, bank, pins), strict=True)
            _update_ejectors(draft, {pin: {"pin": actual_pin} for pin, actual_pin in pin_pairs})
        prompter.wait_for_enter("Run the empty belt at its working speed, and fetch a crate of medium-sized potatoes.")
        timings = {bank: _calibrate_bank(context, trigger, bank) for bank in banks}
    return {"banks": timings, "shots": trigger.shot_count, "puffs": trigger.pulse_count}


def _ask_bank_distances(context: StepContext, banks: list[str]) -> None:
    prompter = context.prompter
    site = context.draft.partial_site
    camera_x_mm = site.geometry.camera_mm[0]
    x_mm_by_pin = {ejector.pin: ejector.x_mm for ejector in site.ejectors}
    for bank in banks:
        ejectors = [ejector for ejector in site.ejectors if ejector.bank == bank]
        previous_x_mm = float(np.min([ejector.x_mm for ejector in ejectors]))  # NaN before the first measurement
        default_mm = None if np.isnan(previous_x_mm) else round(previous_x_mm - camera_x_mm)
        question = f"How far downstream is the {bank} bank, in mm {DISTANCE_ORIGIN_TEXT}?"
        bank_x_mm = camera_x_mm + prompter.ask_number("distance", question, DISTANCE_LIMITS_MM, default_mm)
        for ejector in ejectors:
            stagger_mm = float(np.nan_to_num(ejector.x_mm - previous_x_mm))
            x_mm_by_pin[ejector.pin] = round(bank_x_mm + stagger_mm, 1)
    belt_end_mm = None
    max_distance_mm = max(x_mm_by_pin.values()) - camera_x_mm
    question = "Do potatoes fly off the belt's end before they are hit?"
    if prompter.ask_yes_no("past-end", question, default=bool(site.belt.end_mm)):
        limits_mm = max(max_distance_mm - MAX_FLIGHT_MM, 0), max_distance_mm
        default_mm = None if site.belt.end_mm is None else round(site.belt.end_mm - camera_x_mm)
        question = f"How far is the belt's end {DISTANCE_ORIGIN_TEXT}?"
        belt_end_mm = camera_x_mm + prompter.ask_number("belt-end", question, limits_mm, default_mm)
    ejector_changes = [{"x_mm": x_mm_by_pin[ejector.pin]} for ejector in site.ejectors]
    with context.draft.update_or_roll_back(ejectors=ejector_changes, belt={"end_mm": belt_end_mm}):
        context.draft.load_site()


def _calibrate_bank(context: StepContext, trigger: ValveTrigger, bank: str) -> StepResult:
    prompter = context.prompter
    draft = context.draft
    is_retry = False

    def measure_bank_timing() -> tuple[BankTimingTest, StepResult]:
        nonlocal is_retry
        if is_retry:
            prompter.run_with_retry(partial(_ask_bank_distances, context, [bank]))
        is_retry = True
        timing_test = BankTimingTest(prompter, trigger, draft.load_site(), _get_bank_ejectors(draft, bank))
        timing = timing_test.measure_timing()
        delays = {"open_ms": timing.open_ms, "close_ms": timing.close_ms}
        changes_by_pin = {
            ejector.pin: delays | {"x_mm": round(ejector.x_mm + timing.shift_mm, 1)}
            for ejector in _get_bank_ejectors(draft, bank)
        }
        _update_ejectors(draft, changes_by_pin)
        return timing_test, delays | {"x_mm": min(ejector.x_mm for ejector in _get_bank_ejectors(draft, bank))}

    timing_test, result = prompter.run_with_retry(measure_bank_timing)
    timing_test.verify_lanes(_get_bank_ejectors(draft, bank))
    prompter.print_message(
        f"Every lane has hit. The bank is at x = {result['x_mm']:g} mm; its valves open in {result['open_ms']:g} ms."
    )
    return result


def _get_bank_ejectors(draft: SiteDraft, bank: str) -> list[Ejector]:
    """Return the ejectors of `bank` in lane order."""
    ejectors = (ejector for ejector in draft.load_site().ejectors if ejector.bank == bank)
    return sorted(ejectors, key=lambda ejector: ejector.y_mm)


def _update_ejectors(draft: SiteDraft, changes_by_pin: dict[int, dict[str, Any]]) -> None:
    ejector_changes = [changes_by_pin.get(ejector.pin, {}) for ejector in draft.partial_site.ejectors]
    with draft.update_or_roll_back(ejectors=ejector_changes):
        draft.load_site()
