"""Tests of the HTTP API: responses, request validation, authentication and metrics."""

import csv
import io
import json
import re
import shutil
import socket
import sqlite3
import subprocess
from contextlib import closing
from dataclasses import fields
from pathlib import Path

import cv2
import httpx
import numpy as np
import pytest
import yaml
from fake_belt import run_spudsort

from spudsort.daemon.command_handlers import build_command_handlers
from spudsort.errors import InputError
from spudsort.records.report_queries import read_lot
from spudsort.web import live_view, server
from spudsort.web.authentication import Authenticator
from spudsort.web.context import WebContext
from spudsort.web.password import set_password
from spudsort.web.routes import build_app

PROMETHEUS_DIRECTORY = Path(__file__).parents[2] / "docs/prometheus"
PASSWORD = "king edward"
JSON_HEADERS = {"Content-Type": "application/json"}
requires_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")


@pytest.fixture
def now_s():
    return [0]


@pytest.fixture
def client(harness, tmp_path, now_s):
    renderer = live_view.LiveViewRenderer(harness.sorter, harness.preview_buffer)
    commands = build_command_handlers(
        store=harness.store,
        switcher=harness.switcher,
        teaching_session=harness.teaching_session,
        get_status=dict,
        wait_for_status=dict,
        reset_guard=lambda: None,
    )
    context = WebContext(
        site=harness.sorter.site,
        stats=harness.stats,
        recent_tubers=harness.frame_processor.recent_tubers,
        live_view=renderer,
        store=harness.store,
        resolver=harness.resolver,
        recorder=harness.recorder,
        commands=commands,
        teaching_session=harness.teaching_session,
        sample_collector=harness.sample_collector,
    )
    app = build_app(context, Authenticator(tmp_path, required=False, clock=lambda: now_s[0]))
    with (
        server.open_listener("127.0.0.1", 0, tmp_path) as listener,
        server.serve_app(listener, app),
        httpx.Client(base_url=server.format_url(listener), trust_env=False) as client,
    ):
        yield client


def test_dashboard_lists_rejects_with_their_thumbnails(client):
    dashboard = client.get("/api/now").json()
    assert dashboard["reasons"] == [["injury", sum(reject_count for _, _, reject_count in dashboard["sizes"])]]
    assert len(dashboard["rejects"]) == 6
    for card in dashboard["rejects"]:
        thumbnail = cv2.imdecode(np.frombuffer(client.get(card["picture"]).content, np.uint8), cv2.IMREAD_COLOR)
        assert card["reasons"] == ["injury"]
        assert thumbnail[20:-20, 20:-20].mean(axis=(0, 1)) == pytest.approx((0, 0, 255), abs=10)


def test_live_view_is_encoded_on_demand_and_once_for_all_clients(harness, client, monkeypatch):
    encode_calls = []
    original_imencode = cv2.imencode
    monkeypatch.setattr(cv2, "imencode", lambda *arguments: encode_calls.append(1) or original_imencode(*arguments))
    harness.run_for(1)
    harness.recorder.flush()
    assert client.get("/api/belt").json()["picture"] is None
    assert not encode_calls
    harness.run_for(0.04)
    frames = [client.get("/api/belt").json() for _ in range(5)]
    assert len(encode_calls) == 1
    assert {tuber["grade"] for tuber in frames[-1]["tubers"]} == {"normal", "injury"}


def test_preview_reports_changed_verdicts_without_modifying_settings(harness, client):
    original_settings = harness.store.settings
    reject_count = sum(tuber.verdict.reject for tuber in harness.sorter.graded_tubers)
    preview = client.post("/api/preview", json={"recipe": "default", "defect": "injury", "value": 0}).json()
    assert (preview["rejected_now"], preview["rejected_then"], preview["newly_kept"]["count"]) == (
        reject_count,
        0,
        reject_count,
    )
    assert harness.store.settings is original_settings


def test_cross_origin_and_invalid_requests_are_rejected_without_effect(harness, client):
    original_settings = harness.store.settings
    pause_body = b'{"paused": true}'
    for expected_status, headers in (
        (421, {"Host": "other-site.example"}),
        (421, {"Host": "localhost@other-site.example"}),
        (403, {"Origin": "http://other-site.example"}),
        (403, {"Origin": "http://localhost:9999"}),
        (403, {"Origin": "null"}),
        (403, {"Sec-Fetch-Site": "cross-site"}),
        (431, {"X-Padding": "x" * 20_000}),
    ):
        assert (
            client.post("/api/pause", content=pause_body, headers=JSON_HEADERS | headers).status_code == expected_status
        ), headers
        assert client.get("/api/now", headers=headers).json().keys() == {"error"}
    assert client.post("/api/pause", content=pause_body, headers={"Content-Type": "text/plain"}).status_code == 415
    for expected_status, path, body in (
        (413, "pause", pause_body + b" " * 9000),
        (400, "pause", b'{"paused": "yes"}'),
        (400, "pause", b"\xff{"),
        (400, "pause", b"[" * 5000),
        (400, "start-lot", b'{"name": " "}'),
        (400, "start-lot", b'{"name": "a\\nb"}'),
        (400, "start-lot", b'{"name": "\\ud800"}'),
        (400, "sensitivity", b'{"recipe": "default", "defect": "injury", "value": NaN}'),
        (409, "sensitivity", b'{"recipe": "seed", "defect": "injury", "value": 5}'),
        (409, "sensitivity", b'{"recipe": "default", "defect": "warts", "value": 5}'),
        (409, "recipe", b'{"name": "../choices"}'),
        (409, "valve", b'{"pin": 99, "dead": true}'),
        (409, "end-lot", b'{"key": "x"}'),
        (404, "counts", b'{"lot": 99999999999999999999, "outlets": {}}'),
    ):
        assert client.post(f"/api/{path}", content=body, headers=JSON_HEADERS).status_code == expected_status, body
    assert harness.store.settings is original_settings
    assert client.post(
        "/api/pause", content=pause_body, headers=JSON_HEADERS | {"Origin": str(client.base_url)}
    ).is_success


def test_malformed_and_oversized_http_requests_are_rejected(client):
    request_head = b"POST /api/pause HTTP/1.1\r\nHost: localhost\r\n"
    for expected_status, request in (
        (b"400", b"\x16\x03\x01 garbage\r\n\r\n"),
        (b"400", request_head + b"Content-Length: -1\r\n\r\n"),
        (b"413", request_head + b"Content-Length: 9999999999\r\n\r\n"),
        (b"413", request_head + b"Transfer-Encoding: chunked\r\n\r\nffffff\r\n" + b"x" * 9000),
    ):
        with socket.create_connection(("127.0.0.1", client.base_url.port), timeout=2) as connection:
            connection.sendall(request)
            assert connection.recv(100).split()[1] == expected_status


def test_password_protects_every_route_except_healthz(client, tmp_path):
    set_password(tmp_path, PASSWORD)
    assert PASSWORD not in (tmp_path / "password").read_text()
    paths = ("/", "/metrics", "/api/now", "/api/belt", "/lots/1.csv", "/static/main.js", "/unknown")
    assert {client.get(path).status_code for path in paths} == {401}
    assert client.post("/api/pause", json={"paused": True}).status_code == 401
    assert "state" in client.get("/healthz").json()
    assert client.get("/metrics", auth=("prometheus", PASSWORD)).is_success
    assert client.post("/sign-in", data={"password": PASSWORD}).status_code == 303
    assert client.get("/api/now").is_success
    set_password(tmp_path, "maris piper")
    assert client.get("/api/now").status_code == 401


def test_failed_sign_in_attempts_are_rate_limited(client, tmp_path, now_s):
    set_password(tmp_path, PASSWORD)
    status_codes = [
        client.post("/sign-in", data={"password": password}).status_code for password in (*"abcde", PASSWORD)
    ]
    assert status_codes == [401] * 5 + [429]
    now_s[0] += 61
    assert client.post("/sign-in", data={"password": PASSWORD}).status_code == 303


def test_non_loopback_listener_requires_a_password(tmp_path):
    with pytest.raises(InputError, match="spudsort password"):
        server.open_listener("0.0.0.0", 0, tmp_path)
    set_password(tmp_path, PASSWORD)
    server.open_listener("0.0.0.0", 0, tmp_path).close()


def test_lot_name_is_escaped_in_every_report_format(harness, client, tmp_path):
    name = "=1+1;=2 <b>\"/../ä'); DROP TABLE lots; --"
    client.post("/api/start-lot", json={"name": name, "grower": "0012"})
    harness.run_for(0.5)
    assert harness.read_lot().name == name
    csv_response = client.get("/lots/2.csv")
    assert csv_response.headers["content-disposition"] == 'attachment; filename="lot-2-1-1-2-b-drop-table-lots.csv"'
    row = next(csv.DictReader(io.StringIO(csv_response.content.decode("utf-8-sig"))))
    assert (row["lot"][:9], row["grower"]) == ("'=1+1;'=2", "'0012")
    assert "=2 &lt;b&gt;" in (html := client.get("/lots/2.html").text)
    assert "=2 <b>" not in html

    cli_result = run_spudsort("report", "--state", tmp_path, "--lot", name, "--out", tmp_path / "lot.CSV", "--json")
    assert json.loads(cli_result.stdout) == client.get("/lots/2.json").json()
    assert (tmp_path / "lot.CSV").read_bytes() == csv_response.content


def test_accuracy_is_estimated_once_every_outlet_has_a_hand_count(harness, client):
    outlet_totals = {name: subtotal.tuber_count for name, subtotal in harness.read_lot().outlets.items()}
    hand_counts = {"waste": {"good": 1, "bad": outlet_totals["waste"] - 1}}
    client.post("/api/counts", json={"lot": 1, "outlets": hand_counts})
    assert harness.read_lot().accuracy is None
    client.post(
        "/api/counts", json={"lot": 1, "outlets": hand_counts | {"kept": {"good": outlet_totals["kept"] - 2, "bad": 2}}}
    )
    accuracy = harness.read_lot().accuracy
    assert accuracy.bad_removed.pct == round(100 * (outlet_totals["waste"] - 1) / (outlet_totals["waste"] + 1), 1)
    assert accuracy.good_lost.pct == round(100 / (outlet_totals["kept"] - 1), 1)


def test_corruption_found_by_a_report_quarantines_the_database_and_sorting_continues(harness, start_harness, tmp_path):
    harness.stop_sorting()
    with closing(sqlite3.connect(harness.database_file)) as database:
        (page_number,) = database.execute("SELECT rootpage FROM sqlite_master WHERE name = 'hand_counts'").fetchone()
    with harness.database_file.open("r+b") as file:
        file.seek(4096 * (page_number - 1))
        file.write(b"garbage")
    restarted_harness = start_harness()
    context = WebContext(
        **{field.name: None for field in fields(WebContext)} | {"recorder": restarted_harness.recorder}
    )
    with pytest.raises(InputError):
        context.read_records(read_lot, 1)
    assert len(restarted_harness.run_for(1.5)) == restarted_harness.read_lot().tuber_count > 0
    assert [b"garbage" in file.read_bytes() for file in tmp_path.glob("*.damaged-*[0-9]")] == [True]


def run_promtool(*arguments, **options):
    result = subprocess.run(["promtool", *arguments], capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr


@requires_promtool
def test_promtool_accepts_the_metrics_the_configuration_and_the_alerts(client, tmp_path):
    metrics = client.get("/metrics").text
    run_promtool("check", "metrics", input=metrics)
    config_directory = shutil.copytree(PROMETHEUS_DIRECTORY, tmp_path / "prometheus")
    (config_directory / "spudsort.password").write_text(PASSWORD)
    run_promtool("check", "config", config_directory / "prometheus.yml")
    run_promtool("test", "rules", Path(__file__).with_name("alerts_test.yml"))
    rules = yaml.safe_load((PROMETHEUS_DIRECTORY / "alerts.yml").read_text())["groups"][0]["rules"]
    alert_metric_names = {name for rule in rules for name in re.findall(r"spudsort_\w+", rule["expr"])}
    assert alert_metric_names <= set(re.findall(r"# TYPE (\w+)", metrics))
