"""Decode the edges of a quadrature encoder's two channels into a signed position."""

from collections import deque

STEPS_PER_CYCLE = 4
PHASES = {(False, False): 0, (True, False): 1, (True, True): 2, (False, True): 3}  # by the levels of A and B


class QuadratureDecoder:
    """Each edge is one step, and is forward when channel A leads B. Dither across an edge therefore sums to zero."""

    def __init__(self, *, level_a: bool, level_b: bool) -> None:
        self.step_count = 0
        self.lost_edge_count = 0
        self._levels = [level_a, level_b]
        self._sequence_numbers = [0, 0]
        self._recent_directions = deque([0] * (STEPS_PER_CYCLE + 1), maxlen=STEPS_PER_CYCLE + 1)

    def add_edge(self, channel: int, *, level: bool, line_seqno: int, global_seqno: int) -> bool:
        """Apply an edge that took `channel` (0 for A, 1 for B) to `level`. Returns False if it was already counted.

        `line_seqno` and `global_seqno` are the kernel's counts of edges on that channel and on both. They include the
        edges that it dropped from a full buffer or has yet to deliver.
        """
        other_channel = 1 - channel
        channel_edge_count = line_seqno - self._sequence_numbers[channel]
        other_edge_count = global_seqno - line_seqno - self._sequence_numbers[other_channel]
        if channel_edge_count <= 0:
            return False
        previous_phase = self._get_phase()
        self._sequence_numbers[channel] = line_seqno
        self._sequence_numbers[other_channel] += other_edge_count
        self._levels[channel] = level
        self._levels[other_channel] ^= other_edge_count % 2 == 1
        phase_change = (self._get_phase() - previous_phase) % STEPS_PER_CYCLE
        direction = 1 if (self._levels[0] != self._levels[1]) == (channel == 0) else -1
        if channel_edge_count > 1 or other_edge_count:
            self.lost_edge_count += channel_edge_count + other_edge_count - 1
            # Travel alternates between the channels, so any further edges on one of them were dither.
            max_step_count = 2 * min(channel_edge_count, other_edge_count) + 1
            self.step_count += self._estimate_steps(phase_change, direction, max_step_count)
        elif phase_change:
            self.step_count += direction
            self._recent_directions.append(direction)
        else:
            self._correct_missed_interrupt(direction)
        return True

    def _get_phase(self) -> int:
        return PHASES[self._levels[0], self._levels[1]]

    def _estimate_steps(self, phase_change: int, direction: int, max_step_count: int) -> int:
        """Return the travel across lost edges, the last step of which was in `direction`.

        `phase_change` fixes the travel to within whole cycles. Those are counted only if the direction was constant
        before the gap and is the same after it, so that a stopped belt never appears to move.
        """
        is_steady = all(recent_direction == direction for recent_direction in self._recent_directions)
        max_travel = max_step_count if is_steady else 2
        return direction * (max_travel - (max_travel - direction * phase_change) % STEPS_PER_CYCLE)

    def _correct_missed_interrupt(self, direction: int) -> None:
        """Handle an edge that repeats its channel's level, because the kernel missed the preceding edge.

        During steady travel in `direction`, the other channel's edge between the two was decoded as a reversal, and one
        cycle is missing. Otherwise the edge is a glitch, and adds no travel.
        """
        if list(self._recent_directions) == [direction] * STEPS_PER_CYCLE + [-direction]:
            self.step_count += STEPS_PER_CYCLE * direction
            self.lost_edge_count += 1
            self._recent_directions.extend([direction] * len(self._recent_directions))
