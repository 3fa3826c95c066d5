"""The server. It listens on loopback alone, and answers only requests that carry its token.

Every account on the machine can reach loopback, so the token in the address is what keeps a table
private. It is never put in a cookie, which a browser would send to every other local port too.
"""

import base64
import contextlib
import secrets
import tempfile
import threading
import webbrowser
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import flask
import waitress
from werkzeug.exceptions import HTTPException

from gradrace.api.sources import is_data
from gradrace.base.errors import InputError, cause_of
from gradrace.base.language import language, speaking
from gradrace.base.messages import say
from gradrace.play.worker import Worker
from gradrace.problems.catalog import FORMULAS, TABLES
from gradrace.report.page import PageText, html_of

HOST, MOST_TABLE_BYTES = "127.0.0.1", 2 * 10**6
_MOST_REQUEST_BYTES = MOST_TABLE_BYTES * 3 // 2
_HEADERS = {
    "Content-Security-Policy": "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_FORWARDING_PAGE = """<!doctype html>
<meta charset="utf-8">
<meta http-equiv="refresh" content="0; url={address}">
<title>gradrace</title>
<a href="{address}">gradrace</a>
"""


def _too_large() -> str:
    return say(
        "the limit here is {most:g} MB. For more, use `gradrace race`.", most=MOST_TABLE_BYTES / 1e6
    )


def first_question(problem: str) -> dict[str, str]:
    """Returns what the page asks first. A file is sent along, as if the user had opened it."""
    if problem.lower() in TABLES or not is_data(problem, False):
        return {"text": problem}
    try:
        with (path := Path(problem).expanduser()).open("rb") as file:
            content = file.read(MOST_TABLE_BYTES + 1)
    except OSError as error:
        raise InputError(
            "cannot read {file}: {cause}.", file=problem, cause=cause_of(error)
        ) from None
    if len(content) > MOST_TABLE_BYTES:
        raise InputError(_too_large())
    return {"table": base64.b64encode(content).decode(), "file": path.name}


def application(first: dict[str, str], ask: Callable[[Any], str], token: str) -> flask.Flask:
    """Returns the web application, which shows the page and passes its questions to `ask`."""
    app = flask.Flask(__name__, static_folder=None)
    app.config.update(TRUSTED_HOSTS=[HOST, "localhost"], MAX_CONTENT_LENGTH=_MOST_REQUEST_BYTES)
    data = {"first": first, "mostBytes": MOST_TABLE_BYTES, "tooLarge": _too_large()}
    page = html_of(PageText("gradrace"), data, served=True, built_in=[*FORMULAS, "line"])

    @app.before_request
    def require_token() -> None:
        given = flask.request.args.get("token", "")
        if not secrets.compare_digest(given.encode(), token.encode()):
            reason = say(
                "the token is missing or wrong. "
                "Open the whole address that `gradrace play` printed."
            )
            flask.abort(403, reason)

    @app.before_request
    def own_page_only() -> None:
        request, own = flask.request, f"http://{flask.request.host}"
        is_foreign = request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site")
        if request.origin not in (None, own) or (is_foreign and request.method != "GET"):
            flask.abort(403, say("this server answers only its own page."))

    @app.after_request
    def keep_private(response: flask.Response) -> flask.Response:
        response.headers.update(_HEADERS)
        return response

    @app.get("/")
    def show() -> str:
        return page

    @app.post("/ask")
    def reply() -> flask.Response:
        try:
            return flask.Response(ask(flask.request.get_json()), mimetype="application/json")
        except (InputError, RecursionError) as error:
            flask.abort(400, str(error))

    @app.errorhandler(HTTPException)
    def refuse(error: HTTPException) -> tuple[dict[str, Any], int]:
        return {
            "error": _too_large() if error.code == 413 else error.description
        }, error.code or 400

    # Requests are handled on other threads, which do not know the caller's language.
    app.wsgi_app = speaking(language())(app.wsgi_app)  # type: ignore[method-assign]
    return app


@contextlib.contextmanager
def opened_in_browser(address: str) -> Iterator[None]:
    """Opens the address through a private file, as any account can read a browser's arguments."""
    with tempfile.TemporaryDirectory(prefix="gradrace-") as folder:
        file = Path(folder, "open.html")
        file.touch(0o600)
        file.write_text(_FORWARDING_PAGE.format(address=address), "utf-8")
        # A browser in the terminal returns only when it is closed.
        threading.Thread(target=webbrowser.open, args=[file.as_uri()], daemon=True).start()
        yield


def serve(problem: str, port: int, opens_browser: bool) -> None:
    """Serves the page until Ctrl-C. Port 0 is any free one."""
    first, worker = first_question(problem.strip()), Worker()
    token = secrets.token_hex(24)
    try:
        try:
            server: Any = waitress.create_server(
                application(first, worker.ask, token),
                host=HOST,
                port=port,
                max_request_body_size=10 * _MOST_REQUEST_BYTES,
            )
        except OSError as error:
            raise InputError(
                "cannot listen on port {port}: {cause}.", port=port, cause=cause_of(error)
            ) from None
        address = f"http://{HOST}:{server.effective_port}/?token={token}"
        print(say("The page is at {address}\nCtrl-C stops it.", address=address), flush=True)
        with opened_in_browser(address) if opens_browser else contextlib.nullcontext():
            server.run()
    finally:
        worker.close()
