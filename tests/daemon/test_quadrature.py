"""Quadrature decoding, on simulated kernel edge events."""

import gpiod
import numpy as np
import pytest

from spudsort.hardware.encoder import QuadratureHistory

PIN_A, PIN_B = 4, 5
LEVELS = [(False, False), (True, False), (True, True), (False, True)]
STEP_NS = 250_000
EventType = gpiod.EdgeEvent.Type


def make_events(steps, *, start_phase=0, missed_indices=()):
    """Return one event per step of +1 or -1. The kernel neither reports nor numbers those in `missed_indices`."""
    events = []
    sequence_numbers = [0, 0]
    position = start_phase
    for index, step in enumerate(steps):
        previous_levels = LEVELS[position % 4]
        position += step
        levels = LEVELS[position % 4]
        channel = int(levels[0] == previous_levels[0])
        if index not in missed_indices:
            sequence_numbers[channel] += 1
            event = gpiod.EdgeEvent(
                event_type=(EventType.RISING_EDGE if levels[channel] else EventType.FALLING_EDGE).value,
                timestamp_ns=(index + 1) * STEP_NS,
                line_offset=(PIN_A, PIN_B)[channel],
                global_seqno=sum(sequence_numbers),
                line_seqno=sequence_numbers[channel],
            )
            events.append(event)
    return events


def decode_batches(*batches, start_phase=0):
    level_a, level_b = LEVELS[start_phase]
    history = QuadratureHistory(PIN_A, level_a=level_a, level_b=level_b)
    for batch in batches:
        history.add_events(batch)
    return history


@pytest.mark.parametrize("start_phase", range(4))
def test_count_follows_a_random_walk_at_every_edge(start_phase):
    rng = np.random.default_rng(start_phase)
    steps = np.repeat(rng.choice([-1, 1], 60), rng.integers(1, 30, 60)).tolist()
    history = decode_batches(make_events(steps, start_phase=start_phase), start_phase=start_phase)
    counts = [history.get_count_at((index + 1) * STEP_NS / 1e9) for index in range(len(steps))]
    assert counts == pytest.approx(np.cumsum(steps) / 4)
    assert history.lost_edge_count == 0


def test_count_is_interpolated_during_reverse_travel():
    assert decode_batches(make_events([-1] * 8)).get_count_at(4.5 * STEP_NS / 1e9) == pytest.approx(-4.5 / 4)


@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize("lost_count", [1, 2, 3, 4, 5, 250, 1023])
@pytest.mark.parametrize("first_lost_index", [20, 21])
def test_buffer_overflow_during_steady_travel_loses_no_distance(direction, lost_count, first_lost_index):
    events = make_events([direction] * 1200)
    history = decode_batches(events[:first_lost_index], events[first_lost_index + lost_count :])
    assert (history.get_count_at(10), history.lost_edge_count) == (300 * direction, lost_count)


@pytest.mark.parametrize("amplitude", [1, 2])
def test_dither_of_up_to_half_a_cycle_with_buffer_overflows_does_not_accumulate(amplitude):
    rng = np.random.default_rng(amplitude)
    events = make_events(([1] * amplitude + [-1] * amplitude) * 600)
    batches = [events[start_index + rng.integers(80) : start_index + 100] for start_index in range(0, len(events), 100)]
    assert decode_batches(*batches).get_count_at(10) == 0


def test_chatter_on_one_channel_after_travel_adds_no_distance():
    events = make_events([1] * 40 + [-1, 1] * 500)
    assert decode_batches(events[:40], events[-1:]).get_count_at(10) == 10


@pytest.mark.parametrize("direction", [1, -1])
def test_missed_interrupts_during_steady_travel_lose_no_distance(direction):
    missed_indices = set(np.cumsum(np.random.default_rng(0).integers(8, 30, 20)).tolist())
    history = decode_batches(make_events([direction] * 800, missed_indices=missed_indices))
    assert (history.get_count_at(10), history.lost_edge_count) == (200 * direction, 20)


@pytest.mark.parametrize("batch_size", [1, 7, 400])
def test_events_queued_out_of_order_are_counted_once(batch_size):
    events = make_events([1] * 400)
    for index in range(2, 390, 9):
        events[index], events[index + 1] = events[index + 1], events[index]
    batches = [events[start_index : start_index + batch_size] for start_index in range(0, 400, batch_size)]
    assert decode_batches(*batches).get_count_at(10) == 100
