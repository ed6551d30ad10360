"""Loading and validation of site.yaml."""

import contextlib
import re

import pytest
import yaml
from fake_belt import SITE_TEXT
from hypothesis import given
from hypothesis import strategies as st

from spudsort.config.site import Belt, EncoderConfig, SignalsConfig
from spudsort.config.yaml_loader import find_similar_names
from spudsort.errors import InputError
from spudsort.labels import DEFECTS
from spudsort.site_loader import find_uncovered_lanes_mm, load_site


@pytest.fixture(scope="module")
def load_site_text(tmp_path_factory):
    path = tmp_path_factory.mktemp("site") / "site.yaml"

    def write_and_load(content, *arguments, **options):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_site(path, *arguments, **options)

    return write_and_load


def test_minimal_site_file_gets_safe_defaults(load_site_text):
    site = load_site_text(SITE_TEXT)
    assert site.valves.longest_pulse_ms == 250
    assert site.web.host == "127.0.0.1"
    assert [ejector.pin for ejector in site.ejectors] == [9, 11]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + SITE_TEXT,
        SITE_TEXT.replace("\n", "\r\n"),
        SITE_TEXT.replace("\n", "\r"),
        SITE_TEXT.replace("\n", "  \n\n"),
        SITE_TEXT.upper(),
        SITE_TEXT.replace(": ", ":\N{NO-BREAK SPACE}"),
        SITE_TEXT.replace("width_mm", "Width mm").replace("speed_mm_s", "speed-mm-s"),
        "---\n# Größe\n" + SITE_TEXT + "valves:\n",
        SITE_TEXT.replace("pin: 11", "pin: 011").replace("1000", "1e3").replace("650", '"650"'),
        SITE_TEXT.replace("- {pin: 9", "- &first {pin: 9").replace("pin: 11, x_mm: 650", "<<: *first, pin: 11"),
        SITE_TEXT.replace("belt: {", "belt:\t{").replace("600]}", "600]}\t# a comment"),
    ],
)
def test_formatting_variants_load_as_the_same_site(load_site_text, text):
    assert load_site_text(text) == load_site_text(SITE_TEXT)


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected_message"),
    [
        ("speed_mm_s", "speed_mms", "line 8: belt.speed_mms is not a known key. Did you mean speed_mm_s?"),
        ("open_ms: 14", "colour: 14", "line 11: ejectors[1].colour is not a known key. Use one of: pin"),
        ("pin: 11", "pin: 9", "line 11: ejectors[1].pin is 9, which ejectors[0].pin uses too"),
        ("pin: 11", "pin: on", "ejectors[1].pin is 'on'. It should be an integer"),
        ("belt:", "belt: {}\nBelt:", "line 9: belt is a duplicate key"),
        ("1000", "1 m/s", "belt.speed_mm_s is '1 m/s'. It should be a number"),
        ("1000", ".nan", "belt.speed_mm_s is '.nan'"),
        ("[0, 300]", "[0, 37,5]", "line 10: ejectors[0].y_mm is invalid. The list should have at most 2 items"),
        ("[0, 300]", "[300, 0]", "ejectors[0].y_mm runs from 300 to 0"),
        ("[300, 600]", "[700, 800]", "ejectors[1].y_mm is off the belt"),
        ("mm: [200, 0]", "mm: [-200, 300]", "line 3: geometry.points are collinear"),
        ("[57.7, 867.4]", "[640, 91.6]", "geometry.points are collinear"),
        (
            "600]}\n    - {px: [57.7, 867.4], mm: [200, 0]",
            "0]}\n    - {px: [57.7, 867.4], mm: [200, 600]",
            "are swapped",
        ),
        (
            "9, x_mm: 650",
            "9, x_mm: -150",
            "line 10: ejectors[0].x_mm is -150, but at 1000 mm/s the minimum is -97",
        ),
        ("width_mm: 600", "width_mm: 1200", "the field of view covers only"),
        ("1000}", "1000, end_mm: -200}", "belt.end_mm is -200, so tubers leave the belt before they are fully in view"),
        (
            "  camera_mm",
            "\tcamera_mm",
            "line 3: is not valid YAML (expected <block end>, but found '<block mapping start>'). Tabs",
        ),
        ("  points", " points", "line 3: is not valid YAML"),
        ("belt: {width_mm: 600, speed_mm_s: 1000}\n", "", "belt is missing"),
        ("pin: 11", "pin: 11, bank: Kept", "ejectors[1].bank is 'kept', which is reserved for the belt's end"),
        ("belt:", "web: {names: ['http://shed']}\nbelt:", "web.names[0] is 'http://shed'"),
        ("belt:", "format: 2\nbelt:", "format is '2'"),
    ],
)
def test_invalid_value_is_reported_with_its_line_number(load_site_text, old_text, new_text, expected_message):
    with pytest.raises(InputError, match=re.escape(expected_message)):
        load_site_text(SITE_TEXT.replace(old_text, new_text))


def test_frame_size_that_mismatches_the_calibration_is_rejected(load_site_text):
    with pytest.raises(InputError, match="the frames are 640×480"):
        load_site_text(SITE_TEXT, (640, 480))
    with pytest.raises(InputError, match="the frames are 2560×1920"):
        load_site_text(SITE_TEXT, (2560, 1920))


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("", "contains no settings"),
        (SITE_TEXT.encode("utf-16"), "is not UTF-8"),
        ("#" * 200_000, "over the limit of 128 kB"),
        ("a: " + "[" * 50_000, "nested more than"),
        ("a: &a [*a]", "nested more than"),
        (
            "a0: &a0 x\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(9)),
            "more than 20,000 values",
        ),
    ],
    ids=["empty", "utf-16", "large", "deep", "circular", "alias bomb"],
)
def test_file_over_a_limit_is_rejected(load_site_text, content, expected_message):
    with pytest.raises(InputError, match=expected_message):
        load_site_text(content)


@given(st.data())
def test_mutated_file_loads_or_raises_input_error(load_site_text, data):
    token = data.draw(st.sampled_from(list(re.finditer(r"[\w.]+|\S", SITE_TEXT))))
    replacement = data.draw(
        st.sampled_from(["", "0", "-1", "1e99", "99999", "[]", "{}", "~", "\0", "*x", "!!set", "? [a]", ":"])
    )
    with contextlib.suppress(InputError):
        assert load_site_text(SITE_TEXT[: token.start()] + replacement + SITE_TEXT[token.end() :]).ejectors


def transform_points(*, offset_px=(0, 0), scale=1, **geometry):
    """Return SITE_TEXT with its calibration points scaled about the centre of the frame, then shifted."""
    site = yaml.safe_load(SITE_TEXT)
    for point in site["geometry"]["points"]:
        point["px"] = [
            centre + scale * (value - centre) + offset
            for value, centre, offset in zip(point["px"], (639.5, 479.5), offset_px, strict=True)
        ]
    site["geometry"] |= geometry
    return yaml.safe_dump(site)


@pytest.mark.parametrize("offset_px", [(-80, 0), (80, 0), (0, -110), (0, 110), (-700, 0)])
def test_points_outside_the_frame_are_rejected(load_site_text, offset_px):
    with pytest.raises(InputError, match=r"geometry.points\[\d\].px is .*outside the frame.*1280×960"):
        load_site_text(transform_points(offset_px=offset_px), (1280, 960))


def test_points_are_checked_against_the_configured_frame_size(load_site_text):
    with pytest.raises(InputError, match="outside the frame"):
        load_site_text(transform_points(offset_px=(80, 0)) + "camera: {size_px: [1280, 960]}")


def test_calculated_points_just_outside_the_frame_are_accepted(load_site_text):
    assert load_site_text(transform_points(scale=1.15), (1280, 960)).geometry.points[0].px[0] < -20
    lens = {"focal_px": 1746, "centre_px": [559.5, 479.5], "distortion": [0, 0, 0, 0, 0]}
    assert load_site_text(transform_points(offset_px=(-80, 0), lens=lens), (1280, 960)).geometry.points[0].px[0] < -20


@pytest.mark.parametrize(
    ("name", "known_names", "expected"),
    [
        ("strobe_pin", SignalsConfig.model_fields, []),
        ("alarm_pin", SignalsConfig.model_fields, []),
        ("length_mm", Belt.model_fields, []),
        ("sprouts", DEFECTS, []),
        ("black_leg", DEFECTS, []),
        ("silver_scurf", DEFECTS, []),
        ("gaurd_pin", SignalsConfig.model_fields, ["guard_pin"]),
        ("ari_pin", SignalsConfig.model_fields, ["air_pin"]),
        ("width", Belt.model_fields, ["width_mm"]),
        ("pinb", EncoderConfig.model_fields, ["pin_b"]),
        ("scab", DEFECTS, ["common_scab"]),
        ("green", DEFECTS, ["greening"]),
        ("black", DEFECTS, ["black_dot", "black_scurf"]),
    ],
)
def test_only_misspellings_and_abbreviations_get_a_suggestion(name, known_names, expected):
    assert find_similar_names(name, known_names) == expected


def test_host_names_are_converted_to_lower_case(load_site_text):
    assert load_site_text(SITE_TEXT + "web: {names: [Sorter.Farm.lan]}").web.names == ("sorter.farm.lan",)


def test_uncovered_lanes_are_found(load_site_text):
    assert find_uncovered_lanes_mm(load_site_text(SITE_TEXT.replace("[300, 600]", "[350, 560]"))) == [
        (300, 350),
        (560, 600),
    ]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (SITE_TEXT.replace("pin: 11", "pin: 4"), "is 4, which is high while a Pi boots.*16 safe pins are free: 10, 11"),
        (SITE_TEXT + "signals: {feed_permit_pin: 14}", "signals.feed_permit_pin is 14, which is high"),
        (SITE_TEXT + "signals: {guard_pin: 9}", "guard_pin is 9, which ejectors.0..pin uses too"),
        (SITE_TEXT + "encoder: {pin: 40, mm_per_count: 1}", "not on a Pi's header"),
        (SITE_TEXT + "encoder: {pin: 4, pin_b: 40, mm_per_count: 1}", "encoder.pin_b is 40, which is not on a Pi's"),
        (SITE_TEXT + "encoder: {pin: 4, pin_b: 4, mm_per_count: 1}", "pin_b is 4, which encoder.pin uses too"),
        (SITE_TEXT + "encoder: {pin: 4, pin_b: 9, mm_per_count: 1}", "pin_b is 9, which ejectors.0..pin uses too"),
        (SITE_TEXT + "valves: {active_low: yes}", "needs 'driver: gpiod'"),
        (SITE_TEXT + "valves: {chip: tegra234-gpio}", "Set 'driver: gpiod'"),
    ],
)
def test_unsafe_wiring_is_rejected(load_site_text, text, expected_message):
    with pytest.raises(InputError, match=expected_message):
        load_site_text(text, check_wiring=True)


def test_inputs_and_other_boards_may_use_pins_that_are_high_at_boot(load_site_text):
    assert load_site_text(SITE_TEXT + "signals: {guard_pin: 5}", check_wiring=True).signals.guard_pin == 5
    jetson_text = SITE_TEXT.replace("pin: 11", "pin: 4") + "valves: {driver: GPIOD, chip: tegra234-gpio}"
    assert load_site_text(jetson_text, check_wiring=True).valves.driver == "gpiod"
