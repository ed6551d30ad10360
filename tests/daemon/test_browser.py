"""End-to-end tests of the operator page in Chromium. Set SPUDSORT_SCREENSHOTS to a directory to save screenshots."""

import json
import os
import re
import shutil
import signal
import time
from pathlib import Path

import pytest
from daemon_harness import wait_until, write_site
from playwright.sync_api import expect, sync_playwright

from spudsort.records.report_queries import read_lots
from spudsort.web.password import set_password

VIEWPORT_SIZES = {"tablet": (1180, 820), "phone": (390, 844)}
LOT_NAME = "North <b>field</b> & “7”"
FIND_LAYOUT_ERRORS_SCRIPT = """() => [...document.querySelectorAll("button, a, input, h1, b")]
    .filter((element) => element.checkVisibility())
    .filter((element) => {
        const box = element.getBoundingClientRect();
        return box.right > innerWidth + 1 || (element.matches("button, a, input") && box.height < 44);
    })
    .map((element) => element.outerHTML)"""

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def site_file(tmp_path):
    """A site whose distant ejectors prevent late shots under CPU load. The guard is latched at the first start."""
    return write_site(tmp_path / "site.yaml", x_mm=2000, signals={"guard_pin": 27})


@pytest.fixture
def daemon(start_daemon, site_file):
    return start_daemon(site_file)


@pytest.fixture(params=VIEWPORT_SIZES)
def page(request, browser, daemon):
    viewport = dict(zip(("width", "height"), VIEWPORT_SIZES[request.param], strict=True))
    with browser.new_context(viewport=viewport, has_touch=True, is_mobile=True) as context:
        page = context.new_page()
        errors = []
        request_urls = []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda page_request: request_urls.append(page_request.url))
        yield page
    assert not errors
    assert all(url.startswith((daemon.url, "data:")) for url in request_urls)


def check_layout(page, name):
    """Assert that no element overflows or is too small to tap, and optionally save a screenshot as `name`."""
    assert page.evaluate(FIND_LAYOUT_ERRORS_SCRIPT) == []
    if screenshot_directory := os.environ.get("SPUDSORT_SCREENSHOTS"):
        page.screenshot(path=Path(screenshot_directory, f"{page.viewport_size['width']}-{name}.png"))


def tap_control(page, name, role="button"):
    page.get_by_role(role, name=name, exact=True).last.tap()


def reset_guard(page):
    expect(page.locator("#state")).to_have_text("Fault")
    tap_control(page, "Reset guard")
    tap_control(page, "All clear: reset")
    expect(page.locator("#state")).to_have_text("Sorting")


def measure_disconnect_delay_s(page):
    start_time_s = time.monotonic()
    page.wait_for_function("() => document.querySelector('#state').textContent === 'No contact'")
    return time.monotonic() - start_time_s


def test_complete_lot_with_a_sensitivity_change_and_a_restart(page, daemon, start_daemon, site_file, tmp_path):
    page.goto(daemon.url)
    reset_guard(page)
    tap_control(page, "Lots", "link")
    for label, text in (("Name", LOT_NAME), ("Grower", "Hill Farm"), ("Variety", "Agria")):
        page.get_by_label(label).fill(text)
    tap_control(page, "Start lot")
    expect(page.locator("#status-details b")).to_have_text(LOT_NAME)
    tap_control(page, "Line", "link")
    expect(page.locator("#rejects img")).to_have_count(6)
    expect(page.locator("#reasons")).to_contain_text("injury")
    # Wait until some tubers have reached the valves.
    wait_until(lambda: read_lots(daemon.state_directory / "records.sqlite", LOT_NAME)[0].tuber_count > 30)
    check_layout(page, "line")

    tap_control(page, "Recipe", "link")
    tap_control(page, "injury 50")
    page.locator("#sensitivity").fill("0")
    expect(page.locator("#preview-summary")).to_contain_text("→ 0.0%")
    expect(page.locator("#preview-changes h2")).to_contain_text("more would be kept")
    expect(page.locator("#status-details")).not_to_contain_text("adjusted")
    check_layout(page, "recipe")
    tap_control(page, "Apply")
    expect(page.locator("#status-details")).to_contain_text("adjusted")

    tap_control(page, "Valves", "link")
    page.get_by_role("button", name="pin 13").tap()
    tap_control(page, "Mark dead")
    expect(page.locator("#alerts")).to_contain_text("valve on pin 13")
    check_layout(page, "valves")

    daemon.stop_process()
    expect(page.locator("#state")).to_have_text("No contact")
    daemon = start_daemon(site_file, port=daemon.port)
    expect(page.locator("#state")).to_have_text("Sorting")
    expect(page.locator("#status-details")).to_contain_text(f"{LOT_NAME}Recipe default, adjusted")
    tap_control(page, "Lots", "link")
    tap_control(page, "End lot")
    tap_control(page, "End lot")
    expect(page.locator("#status-details b")).to_have_text("No lot named")

    row = page.locator(".list-row", has_text=LOT_NAME)
    row.get_by_role("button", name="Count").tap()
    for input_index, tuber_count in enumerate((3, 0, 0, 3)):
        page.locator("dialog input").nth(input_index).fill(str(tuber_count))
    check_layout(page, "count")
    tap_control(page, "Save counts")
    expect(page.locator("dialog")).to_contain_text("100% of bad tubers removed")
    tap_control(page, "Close")
    check_layout(page, "lots")
    with page.expect_download() as download:
        row.get_by_role("link", name="JSON").tap()
    (lot,) = json.loads(download.value.path().read_text())["lots"]
    assert [usage["adjusted"] for usage in lot["in_force"]] == [{}, {"injury": 0}]
    row.get_by_role("link", name="Report").tap()
    expect(page.locator("h1")).to_have_text(LOT_NAME)
    expect(page.locator("#tubers-2")).to_have_text(f"{lot['tubers']:,}")
    expect(page.locator(".thumbnails img").first).to_be_visible()
    check_layout(page, "report")
    daemon.stop_process()
    graded_count = sum(map(int, (tmp_path / "decided").read_text().split()))
    assert sum(lot.tuber_count for lot in read_lots(daemon.state_directory / "records.sqlite")) == graded_count


def test_page_shows_and_recovers_from_a_pause_a_fault_and_a_disconnection(page, daemon, tmp_path):
    set_password(daemon.state_directory, "king edward")
    page.goto(daemon.url)
    page.get_by_label("password").fill("king edward")
    tap_control(page, "Sign in")
    reset_guard(page)
    state_heading = page.locator("#state")
    tap_control(page, "Pause")
    expect(state_heading).to_have_text("Paused")
    check_layout(page, "paused")

    (tmp_path / "dark").touch()
    expect(state_heading).to_have_text("Fault")
    expect(page.locator("#alerts")).to_contain_text("Check the lamps")
    check_layout(page, "fault")
    (tmp_path / "dark").unlink()
    expect(state_heading).to_have_text("Paused")
    page.wait_for_timeout(1000)  # RESUME_DEBOUNCE_MS in main.js
    tap_control(page, "Resume")
    expect(state_heading).to_have_text("Sorting")

    for stop_signal in (signal.SIGSTOP, signal.SIGKILL):  # SIGSTOP makes requests hang, like a network failure
        expect(page.locator("#tuber-rate")).to_be_visible()
        daemon.process.send_signal(stop_signal)
        delay_s = measure_disconnect_delay_s(page)
        print(f"{stop_signal.name}: shown after {delay_s:.2f} s")
        assert delay_s < 3
        expect(page.locator("#tuber-rate")).to_be_hidden()
        expect(page.locator("#pause")).to_be_hidden()
        check_layout(page, "disconnected")
        daemon.process.send_signal(signal.SIGCONT)


def test_label_correction_teaching_and_rollback(browser, start_daemon, site_file, tmp_path):
    (tmp_path / "crate").write_text("good")
    daemon = start_daemon(site_file)
    with browser.new_context(viewport={"width": 1180, "height": 820}, has_touch=True, is_mobile=True) as context:
        page = context.new_page()
        page.goto(daemon.url)
        expect(page.locator("#rejects img")).to_have_count(6)
        box = page.locator("#rejects").bounding_box()
        page.touchscreen.tap(box["x"] + 30, box["y"] + 30)
        expect(page.get_by_label("It is really")).to_have_value("normal")
        check_layout(page, "wrong")
        tap_control(page, "Mark wrong")
        wait_until(lambda: list(daemon.state_directory.glob("samples/wrong.*.zip")))

        tap_control(page, "Teach", "link")
        tap_control(page, "Teach")
        tap_control(page, "Begin")
        for example_class in ("good", "rejects"):
            (tmp_path / "crate").write_text(example_class)
            daemon.wait_until_view_is_replaced()  # the blocks in view have the previous tint
            tap_control(page, f"Run {example_class}")
            expect(page.locator(f"#example-count-{example_class}")).to_have_text(
                re.compile(r"^([2-9]\d|\d{3})$"), timeout=60_000
            )
            tap_control(page, "The last has passed")
            expect(page.get_by_role("button", name="Run good")).to_be_visible()
        check_layout(page, "crates")
        tap_control(page, "Learn")
        expect(page.locator("#teaching-panel")).to_contain_text("The taught model is better", timeout=60_000)
        check_layout(page, "taught")
        page.set_viewport_size(dict(zip(("width", "height"), VIEWPORT_SIZES["phone"], strict=True)))
        check_layout(page, "taught")
        tap_control(page, "Use it")
        page.get_by_label("Variety, or blank").fill("Agria")
        tap_control(page, "Use model")
        expect(page.locator("#models [aria-pressed=false]").last).to_contain_text("for Agria")
        tap_control(page, "Roll back")
        expect(page.locator("#dialog")).to_contain_text("lots of Agria only")
        tap_control(page, "Go back")
        expect(page.locator("#models")).not_to_contain_text("for Agria")
        expect(page.locator("#models [aria-pressed=true]")).to_contain_text("site")
