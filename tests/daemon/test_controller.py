"""The valve controller, on gpiozero's mock pins and an injected clock."""

import itertools

import pytest
from gpiozero.pins.mock import MockFactory

from spudsort.hardware.gpiozero_pins import GpiozeroPins
from spudsort.hardware.pins import PinPlan
from spudsort.valves.controller import ValveController
from spudsort.valves.messages import KeepAlive, ResetGuard, ValveCommand, ValveConfig
from spudsort.valves.scheduler import PulseLimits
from spudsort.valves.shot import BeltState, Shot, Valve

VALVE_PIN = 17
HEARTBEAT_PIN = 20
PERMIT_PIN = 21
AIR_PIN = 5
GUARD_PIN = 6
PIN_PLAN = PinPlan(
    driver="gpiozero",
    valves=(VALVE_PIN, 18),
    heartbeat=HEARTBEAT_PIN,
    feed_permit=PERMIT_PIN,
    air=AIR_PIN,
    guard=GUARD_PIN,
)


class ControllerHarness:
    """A controller with air pressure present and the guard closed, on a belt that runs at 1000 mm/s."""

    def __init__(self, *, guard_latched=False):
        self.now_s = 0.0
        factory = MockFactory()
        self.pin_driver = GpiozeroPins(PIN_PLAN, factory)
        self.mock_pins = {pin: factory.pin(pin) for pin in (*PIN_PLAN.outputs, *PIN_PLAN.inputs)}
        self.mock_pins[AIR_PIN].drive_low()
        self.mock_pins[GUARD_PIN].drive_low()
        config = ValveConfig(PIN_PLAN, PulseLimits(0.25, 0.5), guard_latched=guard_latched)
        self.controller = ValveController(config, self.pin_driver, lambda: self.now_s)

    def make_command(self, *spans_mm, armed=True):
        """Return a command with one shot for each (start, end) in `spans_mm`. Each shot's `tuber_id` is its start."""
        valve = Valve(VALVE_PIN, 0.01, 0.008)
        shots = tuple(
            Shot(valve=valve, start_mm=start_mm, latest_mm=start_mm + 10, end_mm=end_mm, tuber_id=start_mm)
            for start_mm, end_mm in spans_mm
        )
        belt = BeltState(1000 * self.now_s, 1000, self.now_s)
        return ValveCommand(armed=armed, feed_permitted=armed, belt=belt, shots=shots)

    def run_until(self, until_s, make_message=None):
        """Advance in 1 ms steps, and send the result of `make_message` every 30 ms unless it is None.

        Returns the times of the edges on `VALVE_PIN`, in milliseconds.
        """
        edge_times_ms = []
        for now_ms in range(round(1000 * self.now_s) + 1, round(1000 * until_s) + 1):
            self.now_s = now_ms / 1000
            previous_level = self.get_level(VALVE_PIN)
            if now_ms % 30 == 0 and (message := (make_message or self.make_command)()):
                self.controller.handle_message(message)
            self.controller.update_outputs()
            if self.get_level(VALVE_PIN) != previous_level:
                edge_times_ms.append(now_ms)
        return edge_times_ms

    def get_level(self, pin):
        return self.mock_pins[pin].state

    def get_level_history(self, pin):
        return [change.state for change in self.mock_pins[pin].states]


@pytest.fixture
def harness():
    harness = ControllerHarness()
    harness.controller.handle_message(harness.make_command((100, 700), (800, 840)))
    return harness


def test_no_output_glitches_at_startup_or_exit():
    harness = ControllerHarness()
    harness.run_until(0.2, lambda: None)
    harness.pin_driver.close()
    assert not any(level for pin in PIN_PLAN.outputs for level in harness.get_level_history(pin))


def test_closing_the_pins_closes_an_open_valve(harness):
    harness.run_until(0.15)
    harness.pin_driver.close()
    assert harness.get_level_history(VALVE_PIN) == [False, True, False]


def test_shots_fire_on_time_in_pulses_no_longer_than_the_limit(harness):
    assert harness.run_until(1) == pytest.approx([90, 340, 348, 598, 606, 692, 790, 832], abs=1)
    assert harness.controller.pop_status().fired_tuber_ids == [100, 800]


def test_message_timeout_deactivates_all_outputs_and_discards_pending_shots(harness):
    harness.run_until(0.12)
    assert harness.run_until(0.5, lambda: None) == pytest.approx([300], abs=1)
    assert not any(harness.get_level(pin) for pin in PIN_PLAN.outputs)
    assert harness.run_until(1) == []
    assert harness.controller.pop_status().discarded_tuber_ids == [800]


def test_keep_alives_without_commands_stop_the_heartbeat_and_the_permit(harness):
    harness.run_until(1)
    assert len(harness.get_level_history(HEARTBEAT_PIN)) == pytest.approx(21, abs=1)
    assert harness.get_level(PERMIT_PIN)
    harness.run_until(2.1, KeepAlive)
    harness.mock_pins[HEARTBEAT_PIN].clear_states()
    harness.run_until(3, KeepAlive)
    assert harness.get_level_history(HEARTBEAT_PIN) == [False]
    assert not harness.get_level(PERMIT_PIN)


def test_pause_closes_the_valve_and_clears_the_permit(harness):
    harness.run_until(0.14)
    assert harness.run_until(1, lambda: harness.make_command(armed=False)) == [150]
    assert not harness.get_level(PERMIT_PIN)


def test_open_guard_discards_shots_and_latches_until_reset_while_closed(harness):
    harness.run_until(0.15)
    harness.mock_pins[GUARD_PIN].drive_high()
    assert harness.run_until(0.2) == [151]
    harness.controller.handle_message(ResetGuard())
    harness.mock_pins[GUARD_PIN].drive_low()
    assert harness.run_until(0.6, lambda: harness.make_command((1000 * harness.now_s + 50, 2000))) == []
    assert not harness.get_level(PERMIT_PIN)
    harness.controller.handle_message(ResetGuard())
    harness.controller.handle_message(harness.make_command((900, 940)))
    assert harness.run_until(1.2) == pytest.approx([890, 932], abs=1)
    assert harness.get_level(PERMIT_PIN)


def test_initially_latched_guard_disables_the_permit_until_reset():
    harness = ControllerHarness(guard_latched=True)
    harness.run_until(0.1)
    assert not harness.get_level(PERMIT_PIN)
    harness.controller.handle_message(ResetGuard())
    harness.run_until(0.2)
    assert harness.get_level(PERMIT_PIN)


@pytest.mark.parametrize(
    ("is_guard_open", "expires_at_s", "is_accepted"), [(False, 1, True), (True, 1, False), (False, 0.05, False)]
)
def test_status_acknowledges_each_reset_request(is_guard_open, expires_at_s, is_accepted):
    harness = ControllerHarness(guard_latched=True)
    if is_guard_open:
        harness.mock_pins[GUARD_PIN].drive_high()
    harness.run_until(0.1)
    harness.controller.handle_message(ResetGuard(7, expires_at_s))
    harness.mock_pins[GUARD_PIN].drive_low()
    harness.run_until(0.2)
    status = harness.controller.pop_status()
    assert status.answered_reset_id == 7
    assert (status.accepted_reset_id == 7) == is_accepted
    assert status.guard_latched != is_accepted


def test_air_input_is_debounced_and_a_loss_disables_the_valves_until_recovery(harness):
    air_pin = harness.mock_pins[AIR_PIN]
    states = []
    for drive_pin, until_s in zip(itertools.cycle([air_pin.drive_high, air_pin.drive_low]), [0.05, 0.11, 0.3, 1.2]):
        drive_pin()
        harness.run_until(until_s)
        is_air_lost = harness.controller.pop_status().air_lost
        states.append((is_air_lost, harness.get_level(PERMIT_PIN), harness.get_level(VALVE_PIN)))
    assert states == [(False, True, False), (False, True, True), (True, False, False), (True, False, False)]
    harness.run_until(1.4)
    assert harness.get_level(PERMIT_PIN)
