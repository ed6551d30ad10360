"""Password authentication: a session cookie for browsers, and HTTP Basic for programs."""

import asyncio
import base64
import hmac
import time
from collections import deque
from collections.abc import Callable
from html import escape
from pathlib import Path
from string import Template
from urllib.parse import parse_qs

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response

from spudsort.web.password import read_password_hash, verify_password

SIGN_IN_TEMPLATE = Template(Path(__file__).with_name("signin.html").read_text("utf-8"))
MAX_FAILURES_PER_ADDRESS = 5
MAX_TOTAL_FAILURES = 20
FAILURE_WINDOW_S = 60.0
SESSION_LIFETIME_S = 30 * 86_400
MAX_CACHED_CREDENTIALS = 64


class Authenticator:
    """Checks requests against the password hash in `state_directory`, and rate-limits failed attempts.

    Unless `required` is set, requests need a password only while one is stored. `clock` times the rate limit.
    """

    def __init__(self, state_directory: Path, *, required: bool, clock: Callable[[], float] = time.monotonic) -> None:
        self._state_directory = state_directory
        self._is_required = required
        self._clock = clock
        self._failures: deque[tuple[float, str]] = deque(maxlen=MAX_TOTAL_FAILURES)  # (time, client address)
        # Avoids running scrypt for every Prometheus scrape.
        self._verified_digests: deque[bytes] = deque(maxlen=MAX_CACHED_CREDENTIALS)
        self._verification_lock = asyncio.Lock()

    async def authenticate_request(self, request: Request, body: bytes) -> Response | None:
        """Return None if `request` may proceed. Otherwise return a challenge, or the redirect after a sign-in."""
        password_hash = read_password_hash(self._state_directory)
        if password_hash is None and not self._is_required:
            return None
        password_hash = password_hash or ""
        # Cookies are not scoped by port, and one host may serve two sorters.
        cookie_name = f"spudsort-{request.scope['server'][1]}"
        is_sign_in = (request.method, request.scope["path"]) == ("POST", "/sign-in")
        if not is_sign_in and password_hash and _is_valid_token(request.cookies.get(cookie_name, ""), password_hash):
            return None
        password = (
            parse_qs(body.decode("latin-1")).get("password", [""])[0] if is_sign_in else _parse_basic_password(request)
        )
        if password is None:
            return _build_challenge(request, 401, "")
        client_address = request.client.host if request.client else ""
        async with self._verification_lock:
            is_correct = await self._check_password(password, password_hash, client_address)
        if is_correct is None:
            return _build_challenge(request, 429, "Too many failed attempts. Wait a minute.")
        if not is_correct:
            return _build_challenge(request, 401, "The password is incorrect.")
        if not is_sign_in:
            return None
        token = _sign_session_token(str(int(time.time()) + SESSION_LIFETIME_S), password_hash)
        response = RedirectResponse("/", 303)
        response.set_cookie(cookie_name, token, SESSION_LIFETIME_S, httponly=True, samesite="strict")
        return response

    async def _check_password(self, password: str, password_hash: str, client_address: str) -> bool | None:
        """Return whether `password` is correct, or None if the rate limit prevented the check."""
        failed_addresses = [
            address for failed_at_s, address in self._failures if self._clock() - failed_at_s < FAILURE_WINDOW_S
        ]
        if failed_addresses.count(client_address) >= MAX_FAILURES_PER_ADDRESS:
            return None
        digest = hmac.digest(password_hash.encode(), f"{client_address} {password}".encode(), "sha256")
        if digest in self._verified_digests:
            return True
        is_below_total_limit = len(failed_addresses) < MAX_TOTAL_FAILURES
        if is_below_total_limit and await run_in_threadpool(verify_password, password, password_hash):
            self._verified_digests.append(digest)
            return True
        self._failures.append((self._clock(), client_address))
        return False if is_below_total_limit else None


def _sign_session_token(expiry_time: str, password_hash: str) -> str:
    """Sign `expiry_time` with `password_hash`, so that the token survives a restart but not a password change."""
    return f"{expiry_time}.{hmac.digest(password_hash.encode(), expiry_time.encode(), 'sha256').hex()}"


def _is_valid_token(token: str, password_hash: str) -> bool:
    expiry_time = token.partition(".")[0]
    expected_token = _sign_session_token(expiry_time, password_hash)
    return hmac.compare_digest(token.encode(), expected_token.encode()) and int(expiry_time) > time.time()


def _parse_basic_password(request: Request) -> str | None:
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    try:
        return base64.b64decode(credentials).decode().partition(":")[2] if scheme.lower() == "basic" else None
    except ValueError:
        return None


def _build_challenge(request: Request, status_code: int, message: str) -> Response:
    headers = {"Retry-After": f"{FAILURE_WINDOW_S:g}"} if status_code == 429 else {}
    if "text/html" in request.headers.get("accept", ""):
        return HTMLResponse(SIGN_IN_TEMPLATE.substitute(message=escape(message)), status_code, headers)
    if request.scope["path"] == "/metrics":  # on other paths, this header would open the browser's own login dialog
        headers["WWW-Authenticate"] = 'Basic realm="Spudsort", charset="UTF-8"'
    return JSONResponse({"error": message or "This request requires the sorter's password."}, status_code, headers)
