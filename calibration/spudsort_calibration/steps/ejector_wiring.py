"""Determine which nozzle each pin of a bank opens, from answers that may be wrong."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

from spudsort.errors import InputError
from spudsort_calibration.prompter import Prompter
from spudsort_calibration.valve_trigger import ValveTrigger

MAX_PULSES_PER_PIN = 6
MAX_RECHECKS = 3


def trace_wiring(prompter: Prompter, trigger: ValveTrigger, bank: str, pins: Sequence[int]) -> list[int]:
    """Pulse each of `pins`, which are in the configured nozzle order, and return them in the actual nozzle order."""
    prompter.print_message(
        f"Each valve of the {bank} bank will fire briefly, in order. Looking downstream, nozzle 1 is on the right."
    )

    def identify_nozzle(pin: int, expected_nozzle: int | None) -> int:
        """Return the first nozzle that is named twice. `expected_nozzle` counts as one answer."""
        answer_counts = Counter([expected_nozzle] if expected_nozzle else [])
        for _ in range(MAX_PULSES_PER_PIN):
            trigger.fire_pulse(pin)
            question = f"Pin {pin}: which nozzle fired? (0 for none)"
            nozzle = prompter.ask_integer("nozzle", question, (0, len(pins)), pins.index(pin) + 1)
            answer_counts[nozzle] += 1
            if answer_counts[nozzle] > 1 and nozzle:
                return nozzle
            if answer_counts[0] > 1:
                raise InputError(f"Pin {pin} opens no nozzle of this bank. Check its wire, its driver and the air.")
        raise InputError(
            f"The answers for pin {pin} disagree. Hold a strip of paper at the nozzles to see which fires."
        )

    nozzle_by_pin = {
        pin: prompter.run_with_retry(partial(identify_nozzle, pin, nozzle)) for nozzle, pin in enumerate(pins, 1)
    }
    for remaining_rechecks in reversed(range(MAX_RECHECKS + 1)):
        pin_counts = Counter(nozzle_by_pin.values())
        if not (conflicting_pins := [pin for pin in pins if pin_counts[nozzle_by_pin[pin]] > 1]):
            break
        message = f"Pins {', '.join(map(str, conflicting_pins))} seem to open the same nozzles."
        if not remaining_rechecks:
            raise InputError(f"{message} Check their wires for a short circuit.")
        prompter.print_warning(f"{message} They will fire again.")
        nozzle_by_pin |= {pin: prompter.run_with_retry(partial(identify_nozzle, pin, None)) for pin in conflicting_pins}
    actual_pins = sorted(pins, key=nozzle_by_pin.__getitem__)
    if swapped_pins := [pin for pin, actual_pin in zip(pins, actual_pins, strict=True) if pin != actual_pin]:
        prompter.print_message(
            f"Pins {', '.join(map(str, swapped_pins))} are swapped. The site file will match the actual wiring."
        )
    return actual_pins
