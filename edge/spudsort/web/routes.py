"""HTTP routes. Blocking handlers run on worker threads, so a slow request does not delay other clients."""

import time
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, RedirectResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from spudsort.daemon import request_models
from spudsort.daemon.command_handlers import Command
from spudsort.daemon.runtime_stats import get_status
from spudsort.errors import InputError
from spudsort.media.images import encode_jpeg
from spudsort.records.report_export import MEDIA_TYPES, build_file_name, export_reports, serialize_summary
from spudsort.records.report_queries import LotReport, list_lots, read_lot
from spudsort.records.value_types import HandCount
from spudsort.web import responses
from spudsort.web.authentication import Authenticator
from spudsort.web.context import WebContext
from spudsort.web.metrics import build_metrics_registry
from spudsort.web.security_middleware import SecurityMiddleware, build_error_response

STATIC_DIRECTORY = Path(__file__).parent / "static"
MAX_LISTED_LOTS = 100
DASHBOARD_CACHE_S = 0.25  # one cached response serves all clients


def build_app(context: WebContext, authenticator: Authenticator) -> ASGIApp:
    """Build the ASGI application, with every route behind `SecurityMiddleware`."""
    routes = [
        Route("/", lambda _: FileResponse(STATIC_DIRECTORY / "index.html")),
        Mount("/static", StaticFiles(directory=STATIC_DIRECTORY)),
        Route("/sign-in", lambda _: RedirectResponse("/", 303), methods=["GET", "POST"]),
        *_build_monitoring_routes(context),
        *_build_status_routes(context),
        *_build_command_routes(context),
        *_build_teaching_routes(context),
        *_build_report_routes(context),
    ]
    exception_handlers = dict.fromkeys((HTTPException, InputError), _handle_error)
    return SecurityMiddleware(
        Starlette(routes=routes, exception_handlers=exception_handlers), authenticator, context.site.web.names
    )


def _build_monitoring_routes(context: WebContext) -> list[BaseRoute]:
    registry = build_metrics_registry(context.stats)

    async def get_health(_: Request) -> Response:
        status = get_status(context.stats)
        return JSONResponse(status, 200 if status["state"] in ("sorting", "paused") else 503)

    async def get_metrics(_: Request) -> Response:
        return Response(generate_latest(registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    return [Route("/healthz", get_health), Route("/metrics", get_metrics)]


def _build_status_routes(context: WebContext) -> list[BaseRoute]:
    @lru_cache(maxsize=1)
    def get_cached_dashboard(_time_bucket: float, _settings_id: int) -> dict[str, Any]:
        return responses.build_dashboard(context)

    # Does no disk I/O, so the page does not mistake a slow SD card for a lost connection.
    async def get_dashboard(_: Request) -> Response:
        return JSONResponse(get_cached_dashboard(time.monotonic() // DASHBOARD_CACHE_S, id(context.store.settings)))

    def get_tuber_image(request: Request) -> Response:
        tuber_id = _parse_path_id(request, "tuber_id")
        is_current_run = request.path_params["run_id"] == responses.RUN_ID
        tuber = context.recent_tubers.find_tuber(tuber_id) if is_current_run else None
        if tuber is None or tuber.image is None:
            raise HTTPException(404, f"The image of tuber {tuber_id} is no longer in the buffer.")
        return Response(encode_jpeg(tuber.image), media_type="image/jpeg")

    return [
        Route("/api/now", get_dashboard),
        Route("/api/machine", lambda _: JSONResponse(responses.build_machine_info(context))),
        Route(
            "/api/belt",
            lambda _: JSONResponse(context.live_view.get_latest_frame() | {"shots": context.stats.pulse_counts}),
        ),
        Route("/api/recipes", lambda _: JSONResponse(responses.build_recipe_status(context))),
        Route("/api/tubers/{run_id}/{tuber_id}.jpg", get_tuber_image),
    ]


def _build_command_routes(context: WebContext) -> list[BaseRoute]:
    def preview_sensitivity(body: request_models.SensitivityRequest) -> dict[str, Any]:
        settings = context.store.settings
        trial_recipe = settings.copy_with_sensitivity(body.defect, body.value).recipe
        return responses.build_recipe_preview(context.recent_tubers.get_tubers(), settings.recipe, trial_recipe)

    return [
        *(_build_post_route(f"/api/{name}", command) for name, command in context.commands.items()),
        _build_post_route("/api/preview", Command(request_models.SensitivityRequest, preview_sensitivity)),
    ]


def _build_teaching_routes(context: WebContext) -> list[BaseRoute]:
    def correct_label(body: request_models.CorrectionRequest) -> None:
        if body.run_id != responses.RUN_ID:
            raise InputError("The sorter has restarted, so that tuber's image is no longer in the buffer.")
        context.sample_collector.correct_label(body.tuber_id, body.defect)

    return [
        Route("/api/teaching", lambda _: JSONResponse(responses.build_teaching_status(context))),
        _build_post_route("/api/correct", Command(request_models.CorrectionRequest, correct_label)),
    ]


def _build_report_routes(context: WebContext) -> list[BaseRoute]:
    def require_report(lot_id: int) -> LotReport:
        if (report := context.read_records(read_lot, lot_id)) is None:
            raise HTTPException(404, f"Lot {lot_id} does not exist.")
        return report

    def download_report(request: Request) -> Response:
        if (file_format := request.path_params["file_format"]) not in MEDIA_TYPES:
            raise HTTPException(404, f"The report format must be one of: {', '.join(MEDIA_TYPES)}.")
        lot = require_report(_parse_path_id(request, "lot_id"))
        disposition = (
            f'{"inline" if file_format == "html" else "attachment"}; filename="{build_file_name(lot, file_format)}"'
        )
        content = context.read_records(lambda database: export_reports(file_format, [lot], database))
        return Response(content, headers={"Content-Disposition": disposition}, media_type=MEDIA_TYPES[file_format])

    def save_hand_counts(body: request_models.ManualCountsRequest) -> None:
        outlets = require_report(body.lot).outlets
        if not body.outlets.keys() <= outlets.keys():
            raise InputError(f"This lot's outlets are {', '.join(outlets)}.")
        counts = {name: HandCount(count.good, count.bad) for name, count in body.outlets.items()}
        context.recorder.save_hand_counts(
            body.lot, {name: count for name, count in counts.items() if count.good_count + count.bad_count}
        )

    return [
        Route(
            "/api/lots",
            lambda _: JSONResponse(
                [serialize_summary(lot) for lot in context.read_records(list_lots, MAX_LISTED_LOTS)]
            ),
        ),
        Route("/lots/{lot_id}.{file_format}", download_report),
        _build_post_route("/api/counts", Command(request_models.ManualCountsRequest, save_hand_counts)),
    ]


def _build_post_route(path: str, command: Callable[[bytes], dict[str, Any]]) -> Route:
    def handle_request(request: Request) -> Response:
        # CSRF protection: a cross-origin page needs a CORS preflight for this type, which is never granted.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise HTTPException(415, "Send application/json.")
        return JSONResponse(command(request.scope["body"]))

    return Route(path, handle_request, methods=["POST"])


def _parse_path_id(request: Request, parameter_name: str) -> int:
    """Return the path parameter as an integer, or 0, which matches no record, if it is not one."""
    try:
        return int(request.path_params[parameter_name])
    except ValueError:
        return 0


async def _handle_error(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return build_error_response(error.status_code, error.detail)
    if isinstance(error, request_models.InvalidRequestError):
        return build_error_response(400, str(error))
    return build_error_response(409, str(error))
