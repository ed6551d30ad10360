"""Parse the technician's answers. Each parser raises ValueError with a message that describes the valid input."""

import re
from collections.abc import Mapping, Sequence

LENGTH_UNITS = {"mm": 1.0, "cm": 10.0, "m": 1000.0, "in": 25.4}
SPEED_UNITS = {"m/s": 1.0, "mm/s": 0.001, "m/min": 1 / 60}
MAX_PIN_COUNT = 256
MAX_PIN_NUMBER = 1023


def parse_number(text: str, minimum: float, maximum: float, units: Mapping[str, float]) -> float:
    """Parse a number with an optional unit. Accepts a decimal comma.

    `units` maps each unit to its scale factor. Its first key is the default unit, and the unit of the result.
    """
    default_unit = next(iter(units), "")
    match = re.fullmatch(r"([-+]?(?:\d+[.,]?\d*|[.,]\d+))\s*(\S*)", text.lower())
    if not match or (match[2] and match[2] not in units):
        raise ValueError(f"Type a number{f', in {default_unit}' if default_unit else ''}.")
    value = float(match[1].replace(",", ".")) * units.get(match[2], 1)
    if not minimum <= value <= maximum:
        raise ValueError(f"{value:g} is not between {minimum:g} and {maximum:g} {default_unit}".strip() + ".")
    return value


def parse_integer(text: str, minimum: int, maximum: int) -> int:
    if not re.fullmatch(r"\d{1,9}", text) or not minimum <= int(text) <= maximum:
        raise ValueError(f"Type an integer from {minimum} to {maximum}.")
    return int(text)


def parse_choice(text: str, options: Sequence[str]) -> str:
    """Return the item of `options` that equals `text`, or that has `text` as a unique prefix."""
    exact_matches = [option for option in options if option == text.lower()]
    matches = exact_matches or [option for option in options if text and option.startswith(text.lower())]
    if len(matches) != 1:
        raise ValueError(f"Type {', '.join(options[:-1])} or {options[-1]}.")
    return matches[0]


def parse_optional_pin(text: str) -> int | None:
    if text.lower() in ("none", "no", "n", "-"):
        return None
    if not re.fullmatch(r"\d{1,4}", text) or int(text) > MAX_PIN_NUMBER:
        raise ValueError("Type the pin number, or none.")
    return int(text)


def parse_pin_list(text: str) -> list[int]:
    """Parse pin numbers and ranges, such as `9-13, 16 17`. A range may be descending."""
    pins: list[int] = []
    for token in re.split(r"[\s,;]+", re.sub(r"\s*[-–]\s*", "-", text).strip(" ,;")):
        if not re.fullmatch(r"\d+(-\d+)?", token) or len(pins) > MAX_PIN_COUNT:
            raise ValueError(f"Type up to {MAX_PIN_COUNT} pin numbers and ranges, such as 9-13, 16, 17.")
        bounds = token.split("-")
        first_pin = parse_integer(bounds[0], 0, MAX_PIN_NUMBER)
        last_pin = parse_integer(bounds[-1], 0, MAX_PIN_NUMBER)
        pins += range(first_pin, last_pin + 1) if first_pin <= last_pin else range(first_pin, last_pin - 1, -1)
    if len(pins) > MAX_PIN_COUNT:
        raise ValueError(f"The list has {len(pins)} pins, and the limit is {MAX_PIN_COUNT}.")
    return pins


def parse_integer_pair(text: str, minimum: int, maximum: int, example: str) -> tuple[int, int]:
    """Parse two integers, such as `1280x960`. The error message shows `example`."""
    match = re.fullmatch(r"(\d+)\s*[x×*, ]\s*(\d+)", text.strip().lower())
    if not match:
        raise ValueError(f"Type two integers, such as {example}.")
    return parse_integer(match[1], minimum, maximum), parse_integer(match[2], minimum, maximum)
