"""The `machine` step: configure the camera, the belt and the wiring of the ejectors and signals."""

import math
import re
from itertools import pairwise
from typing import Any

import numpy as np

from spudsort.config.pin_validation import find_pin_conflicts, find_wiring_errors
from spudsort.config.site import BANK_NAME_PATTERN, SignalsConfig
from spudsort.config.yaml_loader import format_key_path
from spudsort.errors import InputError
from spudsort.hardware.pins import PI_CHIPS
from spudsort.labels import KEPT, WASTE
from spudsort_calibration import health_checks, input_parsers
from spudsort_calibration.backends.base import CameraInfo
from spudsort_calibration.prompter import Prompter
from spudsort_calibration.site_draft import PartialSite
from spudsort_calibration.step_context import StepContext, StepResult

MAX_BANK_COUNT = 8
SIGNAL_DESCRIPTIONS = {  # in the order of the fields of SignalsConfig
    "heartbeat": "the watchdog relay",
    "feed-permit": "the feed permit",
    "air": "the air pressure switch",
    "guard": "the guard's spare contact",
}


def run_step(context: StepContext) -> StepResult:
    prompter = context.prompter
    draft = context.draft
    previous_site = draft.partial_site
    if not context.backend.is_simulated:
        health_checks.print_checks(prompter, health_checks.run_board_checks())
    draft.update_values(
        camera=prompter.run_with_retry(lambda: _ask_camera_settings(context, previous_site)),
        belt=_ask_belt_settings(prompter, previous_site),
    )
    prompter.run_with_retry(lambda: _configure_wiring(context))
    site = draft.partial_site
    if any(getattr(previous_site.camera, key) != getattr(site.camera, key) for key in ("source", "device", "size_px")):
        draft.invalidate_steps("picture", "lens", "geometry")
    if previous_site.belt.width_mm != site.belt.width_mm:
        draft.invalidate_steps("geometry")
    if previous_site.belt.speed_mm_s != site.belt.speed_mm_s:
        draft.invalidate_steps("picture", "speed")
    if previous_site.ejectors != site.ejectors:
        draft.invalidate_steps("ejectors")
    return {"camera": site.camera.source, "size_px": site.camera.size_px, "ejectors": len(site.ejectors)}


def _ask_camera_settings(context: StepContext, site: PartialSite) -> dict[str, Any]:
    prompter = context.prompter
    settings = site.camera
    cameras = context.backend.list_cameras()
    if settings.pipeline:  # device discovery cannot find a custom GStreamer pipeline
        pipeline_camera = CameraInfo(
            name="the pipeline in the site file", source=settings.source, device=settings.device, size_px=(1280, 960)
        )
        cameras.insert(0, pipeline_camera)
    if not cameras:
        raise InputError("No camera was found. Check its cable. A camera on a ribbon cable is only detected at boot.")
    for index, camera in enumerate(cameras):
        prompter.print_message(f"Camera {index + 1}: {camera.name}")
    configured_camera = next(
        (camera for camera in cameras if (camera.source, camera.device) == (settings.source, settings.device)), None
    )
    selected_camera = cameras[0]
    if len(cameras) > 1:
        default_choice = cameras.index(configured_camera or selected_camera) + 1
        choice = prompter.ask_integer("camera", "Which camera faces the belt?", (1, len(cameras)), default_choice)
        selected_camera = cameras[choice - 1]
    default_size_px = (selected_camera is configured_camera and settings.size_px) or selected_camera.size_px
    size_px = prompter.ask_question(
        "size",
        "What image size?",
        lambda text: input_parsers.parse_integer_pair(text, 64, 16_384, "1280x960"),
        "{}x{}".format(*default_size_px),
    )
    return {
        "source": selected_camera.source,
        "device": selected_camera.device,
        "size_px": size_px,
        "pipeline": settings.pipeline if selected_camera is cameras[0] else None,
    }


def _ask_belt_settings(prompter: Prompter, site: PartialSite) -> dict[str, Any]:
    belt = site.belt
    rollers = belt.rollers
    width_mm = prompter.ask_number("width", "How wide is the belt, in mm?", (100, 3000), belt.width_mm or None)
    default_speed_m_s = belt.speed_mm_s / 1000 or None
    speed_m_s = prompter.ask_number(
        "speed", "About how fast does the belt run, in m/s?", (0.03, 6), default_speed_m_s, input_parsers.SPEED_UNITS
    )
    default_surface = "rollers" if rollers else "flat"
    roller_values = None
    if prompter.ask_choice("surface", "What is its surface?", ("flat", "rollers"), default_surface) == "rollers":
        pitch_mm = prompter.ask_number(
            "roller-pitch", "How far apart are the rollers' axles?", (20, 300), rollers.pitch_mm if rollers else None
        )
        diameter_mm = prompter.ask_number(
            "roller-diameter", "What is a roller's diameter?", (15, 300), rollers.diameter_mm if rollers else None
        )
        circumference_mm = math.pi * diameter_mm
        travel_per_revolution_mm = prompter.ask_number(
            "roller-turn",
            "How far does the table travel during one revolution of a roller?",
            (math.ceil(circumference_mm / 10), math.floor(20 * circumference_mm)),
            round(circumference_mm / (rollers.turn_ratio if rollers else 1)),
        )
        turn_ratio = round(circumference_mm / travel_per_revolution_mm, 2)
        roller_values = {"pitch_mm": pitch_mm, "diameter_mm": diameter_mm, "turn_ratio": turn_ratio}
    return {"width_mm": width_mm, "speed_mm_s": round(1000 * speed_m_s, 1), "rollers": roller_values}


def _configure_wiring(context: StepContext) -> None:
    prompter = context.prompter
    site = context.draft.partial_site
    changes: dict[str, Any] = {"valves": _ask_valve_settings(context, site)}
    question = f"Keep the {len(site.ejectors)} configured ejectors?"
    if not (site.ejectors and prompter.ask_yes_no("keep-ejectors", question, default=True)):
        changes["ejectors"] = _ask_ejector_layout(prompter, site.belt.width_mm)
    signal_pins = {
        key: prompter.ask_optional_pin(
            f"{name}-pin", f"Which pin is wired to {description}?", getattr(site.signals, key)
        )
        for (name, description), key in zip(SIGNAL_DESCRIPTIONS.items(), SignalsConfig.model_fields, strict=True)
    }
    changes["signals"] = signal_pins if any(pin is not None for pin in signal_pins.values()) else None
    with context.draft.update_or_roll_back(**changes):
        updated_site = context.draft.partial_site
        if errors := [*find_pin_conflicts(updated_site), *find_wiring_errors(updated_site)]:
            raise InputError("\n".join(f"{format_key_path(key_path)} {message}" for key_path, message in errors[:3]))


def _ask_valve_settings(context: StepContext, site: PartialSite) -> dict[str, Any]:
    prompter = context.prompter
    valves = site.valves
    labels = context.backend.list_gpio_chips()
    if not labels:
        raise InputError("No GPIO chip can be read. Run this with sudo, on the sorter itself.")
    chip = None
    if valves.chip or not set(labels) & set(PI_CHIPS):
        for index, label in enumerate(labels):
            prompter.print_message(f"GPIO chip {index + 1}: {label}")
        default_choice = labels.index(valves.chip) + 1 if valves.chip in labels else 1
        choice = prompter.ask_integer("chip", "Which chip drives the valves?", (1, len(labels)), default_choice)
        chip = labels[choice - 1]
    # The wrong polarity would hold every valve open, so the wizard always asks, and a new machine has no default.
    default_level = ("low" if valves.active_low else "high") if site.ejectors else None
    question = "At which level does a pin open its valve?"
    active_low = prompter.ask_choice("polarity", question, ("high", "low"), default_level) == "low"
    driver = "gpiod" if active_low or chip not in (None, *PI_CHIPS) else valves.driver
    return {"driver": driver, "chip": chip, "active_low": active_low}


def _ask_ejector_layout(prompter: Prompter, width_mm: float) -> list[dict[str, Any]]:
    prompter.print_message("Look downstream. Lanes are counted and measured from the belt's right-hand edge.")
    ejectors: list[dict[str, Any]] = []
    bank_names: list[str] = []
    bank_count = prompter.ask_integer("banks", "How many banks of ejectors are there?", (1, MAX_BANK_COUNT), 1)
    for bank_index in range(bank_count):
        bank = WASTE
        if bank_index:
            question = f"What does bank {bank_index + 1} remove? Give a one-word name for use in recipes."
            bank = prompter.ask_question("bank-name", question, lambda text: _parse_bank_name(text, bank_names))
        bank_names.append(bank)
        question = f"Which pins drive the {bank} bank, from right to left?"
        pins = prompter.ask_question("pins", question, input_parsers.parse_pin_list)
        start_mm = prompter.ask_number(
            "lanes-from", "Where does its first lane begin, in mm?", (-100, width_mm - 10), 0
        )
        end_limits_mm = (start_mm + 10, width_mm + 100)
        end_mm = prompter.ask_number("lanes-to", "Where does its last lane end?", end_limits_mm, width_mm)
        lanes_mm = pairwise(np.linspace(start_mm, end_mm, len(pins) + 1).round(1).tolist())
        ejectors += [
            {"pin": pin, "y_mm": lane_mm, "bank": bank, "x_mm": None}
            for pin, lane_mm in zip(pins, lanes_mm, strict=True)
        ]
    return ejectors


def _parse_bank_name(text: str, used_names: list[str]) -> str:
    if not re.fullmatch(BANK_NAME_PATTERN, text) or text.lower() in (KEPT, *used_names):
        raise ValueError(f"Type a short name, other than {', '.join((KEPT, *used_names))}.")
    return text.lower()
