"""Drive every known output to its inactive level while no daemon runs: the logic of `spudsort close-valves`.

The site file decides the polarity whenever it states one, because a pin record repeats any configuration error of
the last run. The record supplies the pins that the site file no longer lists or cannot be read for.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from spudsort.config.yaml_loader import YamlDocument
from spudsort.errors import InputError
from spudsort.hardware.pins import PI_CHIPS, PinError, PinPlan
from spudsort.valves.failsafe import deactivate_outputs, load_dry_run_record, load_gpio_record

INPUT_PIN_KEYS = (("signals", "air_pin"), ("signals", "guard_pin"), ("encoder", "pin"), ("encoder", "pin_b"))

ValueT = TypeVar("ValueT")


@dataclass(slots=True)
class DeactivationResult:
    driven_plans: list[PinPlan] = field(default_factory=list)  # real pins only
    errors: list[str] = field(default_factory=list)  # each means that a valve may still be open
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class WiringHints:
    """The wiring settings of a site file, read without validation."""

    is_parsed: bool = False
    active_low: bool | None = None  # None unless the file states it
    input_pins: frozenset[int] = frozenset()


def deactivate_known_outputs(state_directory: Path, site_file: Path | None) -> DeactivationResult:
    """Deactivate the outputs recorded in `state_directory` and those of `site_file` (default: the last run's)."""
    result = DeactivationResult()
    record = load_gpio_record(state_directory)
    if dry_run_record := load_dry_run_record(state_directory):
        with suppress(PinError):  # its pin log may have been deleted, and switches no valve
            deactivate_outputs(dry_run_record.plan)
    site_file = site_file or (record.site_file if record else None)
    hints = _read_wiring_hints(site_file) if site_file else WiringHints()
    pending_plan = _exclude_outputs(record.plan, hints.input_pins) if record else None

    # Validating a site file takes seconds on a Pi, so pins whose polarity is undisputed are driven first.
    if pending_plan and (not hints.is_parsed or bool(hints.active_low) == pending_plan.active_low):
        _deactivate_outputs(pending_plan, result)
        pending_plan = None

    site_plan = _load_site_plan(site_file, result) if site_file else None
    if site_plan:
        if not any(_includes_outputs(plan, site_plan) for plan in result.driven_plans):
            _deactivate_outputs(site_plan, result)
        if pending_plan:
            _report_disputed_outputs(pending_plan, site_plan, result)
    elif pending_plan:
        # An invalid file may be truncated, so only a polarity that it states overrides the record.
        active_low = pending_plan.active_low if hints.active_low is None else hints.active_low
        _deactivate_outputs(replace(pending_plan, active_low=active_low), result)
    return result


def _deactivate_outputs(plan: PinPlan, result: DeactivationResult) -> None:
    if not plan.outputs:
        return
    try:
        deactivate_outputs(plan)
    except PinError as error:
        result.errors.append(str(error))
    else:
        result.driven_plans.append(plan)


def _report_disputed_outputs(recorded_plan: PinPlan, site_plan: PinPlan, result: DeactivationResult) -> None:
    """Either level could open a valve on a recorded pin that a site of the opposite polarity does not list."""
    site_pins = site_plan.outputs if _is_same_chip(recorded_plan, site_plan) else ()
    if disputed_pins := sorted(set(recorded_plan.outputs) - set(site_pins)):
        result.errors.append(
            f"the inactive level of pins {', '.join(map(str, disputed_pins))} is unknown: the last run drove them, "
            "but the site file omits them and has the opposite valves.active_low"
        )


def _load_site_plan(site_file: Path, result: DeactivationResult) -> PinPlan | None:
    from spudsort.config.pin_validation import build_pin_plan
    from spudsort.site_loader import load_site  # imports numpy and OpenCV

    try:
        return build_pin_plan(load_site(site_file, check_wiring=True))
    except InputError:
        result.warnings.append(f"{site_file} is missing or invalid. Run: spudsort check --site {site_file}")
        return None


def _read_wiring_hints(site_file: Path) -> WiringHints:
    """Parse `site_file` as the site loader does, so that every spelling of `valves.active_low` is recognized."""
    try:
        document = YamlDocument(site_file)
    except InputError:
        return WiringHints()

    def parse_value(key_path: tuple[str, str], value_type: type[ValueT]) -> ValueT | None:
        try:
            return TypeAdapter(value_type).validate_python(document.get_value(key_path))
        except ValidationError:
            return None

    input_pins = (parse_value(key_path, int) for key_path in INPUT_PIN_KEYS)
    return WiringHints(
        is_parsed=True,
        active_low=parse_value(("valves", "active_low"), bool),
        input_pins=frozenset(pin for pin in input_pins if pin is not None),
    )


def _exclude_outputs(plan: PinPlan, excluded_pins: frozenset[int]) -> PinPlan:
    """Drop `excluded_pins` from the outputs. Driving a pin that is now wired to a contact could short it."""
    outputs = tuple(pin for pin in plan.outputs if pin not in excluded_pins)
    return replace(plan, valves=outputs, heartbeat=None, feed_permit=None)


def _includes_outputs(plan: PinPlan, other_plan: PinPlan) -> bool:
    is_same_wiring = _is_same_chip(plan, other_plan) and plan.active_low == other_plan.active_low
    return is_same_wiring and set(other_plan.outputs) <= set(plan.outputs)


def _is_same_chip(plan: PinPlan, other_plan: PinPlan) -> bool:
    return plan.chip == other_plan.chip or {plan.chip, other_plan.chip} <= {None, *PI_CHIPS}
