"""The belt estimator and the tracker on periodic, featureless, reversing and obstructed belts."""

import cv2
import numpy as np
import pytest
from fake_belt import DEFECT_BGR, Block, FakeBelt, make_site

from spudsort.config.site import EncoderConfig
from spudsort.sorting.fate import Fate

ENCODERS = {
    None: None,
    "single": EncoderConfig(pin=20, mm_per_count=1),
    "quadrature": EncoderConfig(pin=20, pin_b=21, mm_per_count=1),
}
JOG_PROFILE = [(0.9, 1), (1.2, 0), (1.4, 0), (1.7, -0.8), (2.0, -0.8), (2.3, 0), (2.5, 0), (2.8, 1)]
STOP_PROFILE = [(0.6, 1), (0.9, 0), (1.9, 0), (2.2, 1)]


def make_blocks(block_count, spacing_mm):
    return [
        Block(-330 - spacing_mm * i, 60 + 120 * (2 * i % 5), is_defective=i % 2 == 0, size_mm=44 + 4 * (i % 7))
        for i in range(block_count)
    ]


def run_belt(blocks, speed_mm_s=1000, profile=((0, 1),), encoder=None, **belt_options):
    """Run until every block has passed the ejectors. `profile` holds (time, factor of `speed_mm_s`) knots."""
    times_s = np.arange(0, 20, 0.001)
    steps_mm = speed_mm_s * np.interp(times_s, *np.transpose(profile)) / 1000
    travel_mm = np.cumsum(steps_mm)
    encoder_counts = np.cumsum(np.abs(steps_mm)) if encoder == "single" else travel_mm
    belt = FakeBelt(
        blocks,
        get_travel_mm=lambda at_s: float(np.interp(at_s, times_s, travel_mm)),
        site=make_site().model_copy(update={"encoder": ENCODERS[encoder]}),
        get_encoder_count=lambda at_s: int(np.interp(at_s, times_s, encoder_counts)) if encoder else None,
        **belt_options,
    )
    distance_mm = 750 - min(block.belt_offset_mm for block in blocks)
    belt.run_replay(times_s[np.flatnonzero(travel_mm < distance_mm)[-1]])
    return belt


def assert_sorted_correctly(belt, blocks=None):
    blocks = blocks or belt.blocks
    expected_reject_flags = [block.is_defective for block in blocks]
    tubers = sorted(belt.runner.tubers, key=lambda tuber: -tuber.motion.belt_offset_mm)
    assert [tuber.fate is Fate.EJECTED for tuber in tubers] == expected_reject_flags
    assert [belt.is_hit(block) for block in blocks] == expected_reject_flags
    assert all(belt.get_travel_mm(pulse.off_s) > belt.get_travel_mm(pulse.on_s) - 0.5 for pulse in belt.runner.pulses)
    assert belt.runner.sorter.encoder_state == "sound"
    assert belt.runner.faults == []


@pytest.mark.parametrize("seed", range(12))
def test_any_pitch_speed_load_and_reversal_is_sorted_correctly(seed):
    generator = np.random.default_rng(seed)
    block_count = int(generator.integers(2, 14))
    belt = run_belt(
        make_blocks(block_count, spacing_mm=700 / block_count),
        speed_mm_s=generator.uniform(550, 1150),
        profile=[((0, 1),), STOP_PROFILE, JOG_PROFILE][seed % 3],
        encoder=[None, None, "single", "quadrature"][seed % 4],
        pitch_mm=generator.uniform(12, 60),
    )
    assert_sorted_correctly(belt)


def test_ribs_that_advance_one_pitch_per_frame_are_tracked_through_a_stop():
    assert_sorted_correctly(run_belt(make_blocks(2, 100), 750, [(1.0, 1), (1.3, 0), (1.6, 0), (1.9, 1)], pitch_mm=25))


@pytest.mark.parametrize("pitch_mm", [3.7, 7])
def test_ribs_too_fine_to_resolve_do_not_override_an_encoder(pitch_mm):
    assert_sorted_correctly(run_belt(make_blocks(3, 200), 900, STOP_PROFILE, "single", pitch_mm=pitch_mm))


@pytest.mark.parametrize(
    ("encoder", "textured"), [(None, True), ("single", True), ("quadrature", True), ("quadrature", False)]
)
def test_tubers_that_return_in_reverse_keep_their_identity(encoder, textured):
    assert_sorted_correctly(run_belt(make_blocks(12, 60), profile=JOG_PROFILE, encoder=encoder, textured=textured))


def test_tracks_determine_the_direction_of_a_single_channel_encoder_on_a_featureless_belt():
    assert_sorted_correctly(run_belt(make_blocks(18, 50), profile=JOG_PROFILE, encoder="single", textured=False))


@pytest.mark.parametrize("encoder", [None, "single"])
def test_glare_is_not_measured_as_a_stopped_belt(encoder):
    glare = np.random.default_rng(1).integers(0, 255, (120, 20, 1), np.uint8).repeat(3, axis=2)
    glare = cv2.resize(glare, (90, 680), interpolation=cv2.INTER_CUBIC)

    def draw_glare(frame, at_s):
        for band in (frame[:, 130:220], frame[:, 330:420]):
            is_belt = np.ptp(band, axis=2) == 0
            band[is_belt] = glare[is_belt]

    assert_sorted_correctly(
        run_belt(make_blocks(2, 100), profile=STOP_PROFILE, encoder=encoder, draw_overlay=draw_glare)
    )


@pytest.mark.parametrize("profile", [((0, 1),), [(0.75, 1), (0.9, 0), (1.9, 0), (2.2, 1)]])
def test_featureless_empty_belt_fires_no_shot_and_raises_a_fault(profile):
    runner = run_belt([Block(-330, 200, is_defective=True)], profile=profile, textured=False).runner
    assert runner.pulses == []
    assert [tuber.fate for tuber in runner.tubers] == [Fate.UNFIRED]
    assert [fault.name for fault in runner.faults] == ["belt_position_lost"]


def test_hand_over_a_stopped_belt_does_not_change_the_graded_tubers():
    def draw_hand(frame, at_s):
        if 1.0 < at_s < 1.85:
            x_px = int(280 + 200 * np.sin(7 * at_s))
            y_px = int(340 + 250 * np.sin(5 * at_s))
            cv2.rectangle(frame, (x_px - 45, y_px - 45), (x_px + 45, y_px + 45), DEFECT_BGR, -1)

    assert_sorted_correctly(run_belt(make_blocks(12, 50), profile=STOP_PROFILE, draw_overlay=draw_hand))


def test_tuber_removed_from_a_stopped_belt_is_neither_counted_nor_ejected():
    blocks = [
        Block(-600, 100, is_defective=True),
        Block(-700, 300, is_defective=True, removed_at_s=1.2),
        Block(-800, 500),
    ]
    belt = run_belt(blocks, profile=STOP_PROFILE)
    assert_sorted_correctly(belt, [blocks[0], blocks[2]])
    assert not belt.is_hit(blocks[1])


def test_object_fixed_in_the_image_is_not_counted_and_causes_no_false_rejects():
    def draw_object(frame, at_s):
        cv2.rectangle(frame, (230, 60), (350, 150), DEFECT_BGR, -1)

    blocks = [Block(-650 - 150 * i, 60 + 240 * (i % 2), is_defective=i == 2) for i in range(5)]
    assert_sorted_correctly(run_belt(blocks, draw_overlay=draw_object))


def test_belt_that_runs_against_the_x_axis_fires_no_shot_and_raises_a_fault():
    runner = FakeBelt(
        [Block(300 + 90 * i, 200, is_defective=True) for i in range(4)], lambda at_s: -800 * at_s
    ).run_replay(1.2)
    assert (runner.tubers, runner.pulses) == ([], [])
    assert [fault.name for fault in runner.faults] == ["belt_reversed"]


def test_belt_full_of_smooth_tubers_is_counted_and_raises_no_fault():
    blocks = [Block(-1300 - 116 * (i // 5), 68 + 116 * (i % 5), size_mm=108) for i in range(100)]
    runner = FakeBelt(blocks).run_replay(4)
    assert (len(runner.tubers), runner.faults) == (100, [])
