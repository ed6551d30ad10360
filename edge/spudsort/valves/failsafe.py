"""Close the valves when no valve process is running. A pin retains its level after the owning process is killed."""

import json
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from spudsort.files import write_file_atomically
from spudsort.hardware.pins import PinPlan, open_pins

GPIO_RECORD_NAME = "pins.json"
DRY_RUN_RECORD_NAME = "pins.dry-run.json"

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class PinRecord:
    """The pins that a daemon last claimed, and the site file that described them."""

    plan: PinPlan
    site_file: Path | None = None


def deactivate_outputs(plan: PinPlan) -> None:
    """Claim the outputs of `plan`, which turns them off, and release them. Uses gpiod, which imports faster."""
    open_pins(replace(plan, driver="log" if plan.driver == "log" else "gpiod", air=None, guard=None)).close()


def save_pin_record(record: PinRecord, state_directory: Path) -> None:
    """Store `record` for `close-valves`. A dry run has its own file, so it never replaces the GPIO record."""
    path = state_directory / (DRY_RUN_RECORD_NAME if record.plan.driver == "log" else GPIO_RECORD_NAME)
    site_file = str(record.site_file.absolute()) if record.site_file else None
    fields = _serialize_plan(record.plan) | {"site_file": site_file}
    try:
        write_file_atomically(path, json.dumps(fields), inherit_owner=True)
    except OSError as error:
        log.warning("%s: cannot be written (%s), so close-valves needs --site.", path, error.strerror)


def load_gpio_record(state_directory: Path) -> PinRecord | None:
    """Return the record of the last run on real pins, or None if there is no valid record."""
    record = _read_record(state_directory / GPIO_RECORD_NAME)
    return record if record and record.plan.driver != "log" else None


def load_dry_run_record(state_directory: Path) -> PinRecord | None:
    """Return the record of the last dry run, which version 0.1 stored under `GPIO_RECORD_NAME`."""
    records = (_read_record(state_directory / name) for name in (DRY_RUN_RECORD_NAME, GPIO_RECORD_NAME))
    return next((record for record in records if record and record.plan.driver == "log"), None)


def _read_record(path: Path) -> PinRecord | None:
    try:
        fields = dict(json.loads(path.read_bytes()))
        site_file = fields.pop("site_file", None)
        plan = _deserialize_plan(fields)
        if not fields.keys() <= _serialize_plan(plan).keys():
            return None
        is_valid = isinstance(fields["active_low"], bool) and all(isinstance(pin, int) for pin in plan.outputs)
        return PinRecord(plan, Path(site_file) if site_file else None) if is_valid else None
    except (OSError, ValueError, TypeError, KeyError):
        return None


def _serialize_plan(plan: PinPlan) -> dict[str, object]:
    """Return `plan` under the keys of the stored record, which must not change between versions."""
    return {
        "driver": plan.driver,
        "valves": plan.valves,
        "chip": plan.chip,
        "active_low": plan.active_low,
        "heartbeat": plan.heartbeat,
        "feed_permit": plan.feed_permit,
        "air": plan.air,
        "guard": plan.guard,
        "log": plan.log,
        "log_origin_s": plan.log_origin_s,
    }


def _deserialize_plan(fields: dict[str, Any]) -> PinPlan:
    return PinPlan(
        driver=fields["driver"],
        valves=tuple(fields["valves"]),
        chip=fields.get("chip"),
        active_low=fields["active_low"],
        heartbeat=fields.get("heartbeat"),
        feed_permit=fields.get("feed_permit"),
        air=fields.get("air"),
        guard=fields.get("guard"),
        log=fields.get("log", "/dev/null"),
        log_origin_s=fields.get("log_origin_s", 0),
    )
