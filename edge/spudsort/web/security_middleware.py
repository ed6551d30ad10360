"""Reject a request that has an unknown Host, is cross-origin, is too large, or is unauthenticated."""

import asyncio
import ipaddress
import socket
from collections.abc import Iterable
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from spudsort.web.authentication import Authenticator

MAX_BODY_BYTES = 8000
MAX_HEADER_BYTES = 16_000
BODY_TIMEOUT_S = 3.0
SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; style-src 'self' 'unsafe-inline'; "
    "base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def build_error_response(status_code: int, message: str) -> Response:
    return JSONResponse({"error": message}, status_code)


class SecurityMiddleware:
    """Validates and authenticates each request, passes its body to `app` as `scope["body"]`, and adds security headers.

    `host_names` are accepted in the Host header, in addition to localhost and this machine's name and address.
    """

    def __init__(self, app: ASGIApp, authenticator: Authenticator, host_names: Iterable[str]) -> None:
        self._app = app
        self._authenticator = authenticator
        machine_name = socket.gethostname().lower()
        configured_names = (name.lower().rstrip(".") for name in host_names)
        self._allowed_hosts = {"localhost", machine_name, f"{machine_name}.local", *configured_names}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(SECURITY_HEADERS)
            await send(message)

        request = Request(scope, receive)
        try:
            self._validate_headers(request)
            body = await asyncio.wait_for(_read_body(request), BODY_TIMEOUT_S)
            response = (
                None if scope["path"] == "/healthz" else await self._authenticator.authenticate_request(request, body)
            )
        except HTTPException as error:
            body = b""
            response = build_error_response(error.status_code, error.detail)
            response.headers["Connection"] = "close"  # avoids reading the rest of the body
        except (asyncio.TimeoutError, ClientDisconnect):
            body = b""
            response = build_error_response(408, f"The request body was incomplete after {BODY_TIMEOUT_S:g} s.")
        await (response or self._app)({**scope, "body": body}, receive, send_with_headers)

    def _validate_headers(self, request: Request) -> None:
        scope = request.scope
        headers = request.headers
        header_fields = [
            scope["raw_path"],
            scope["query_string"],
            *(field for header in headers.raw for field in header),
        ]
        if sum(map(len, header_fields)) > MAX_HEADER_BYTES:
            raise HTTPException(431, f"The request's URL and headers exceed {MAX_HEADER_BYTES} bytes.")
        host = headers.get("host", "").lower()
        if not self._is_allowed_host(host, scope["server"][0]):
            raise HTTPException(421, "The Host header is not a name of this sorter. Add it to web.names in site.yaml.")
        origin_urls = [headers.get("origin")]
        # A cross-site link may open the index page, which contains no data.
        if (request.method, scope["path"]) != ("GET", "/"):
            origin_urls.append(headers.get("referer"))
            if headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
                origin_urls.append("")
        if any(url is not None and url.lower().split("/")[2:3] != [host] for url in origin_urls):
            raise HTTPException(403, "Cross-origin requests are rejected.")

    def _is_allowed_host(self, host: str, server_address: str) -> bool:
        """Return whether the Host header `host` identifies this sorter. This check prevents DNS rebinding."""
        try:
            parsed_host = urlsplit(f"//{host}")
            name = (parsed_host.hostname or "").rstrip(".")
            _ = parsed_host.port  # raises ValueError if the port is invalid
            if parsed_host.netloc != host or "@" in host:
                return False
            return name in self._allowed_hosts or name == server_address or ipaddress.ip_address(name).is_loopback
        except ValueError:
            return False


async def _read_body(request: Request) -> bytes:
    size_error = HTTPException(413, f"The request body exceeds {MAX_BODY_BYTES} bytes.")
    body = b""
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise size_error
    async for chunk in request.stream():
        if len(body := body + chunk) > MAX_BODY_BYTES:
            raise size_error
    return body
