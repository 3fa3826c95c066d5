"""The server. It listens on loopback alone, and answers only its own page."""

import base64
import webbrowser
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flask
import waitress
from werkzeug.exceptions import HTTPException

from gradrace.api.sources import is_data
from gradrace.base.errors import InputError
from gradrace.play.worker import Worker
from gradrace.problems.catalog import FORMULAS, TABLES
from gradrace.report.page import Story, html_of

HOST, MOST_TABLE_BYTES = "127.0.0.1", 2 * 10**6
_MOST_REQUEST_BYTES = MOST_TABLE_BYTES * 3 // 2
_TOO_LARGE = f"the limit here is {MOST_TABLE_BYTES / 1e6:g} MB. For more, use `gradrace race`."


def first_question(problem: str) -> dict[str, str]:
    """A file that the command names is read here, and from then on is like one that was opened."""
    if problem.lower() in TABLES or not is_data(problem, False):
        return {"text": problem}
    try:
        with (path := Path(problem).expanduser()).open("rb") as file:
            content = file.read(MOST_TABLE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {problem}: {error.strerror}.") from None
    if len(content) > MOST_TABLE_BYTES:
        raise InputError(_TOO_LARGE)
    return {"table": base64.b64encode(content).decode(), "file": path.name}


def application(first: dict[str, str], ask: Callable[[Any], str]) -> flask.Flask:
    app = flask.Flask(__name__, static_folder=None)
    app.config.update(TRUSTED_HOSTS=[HOST, "localhost"], MAX_CONTENT_LENGTH=_MOST_REQUEST_BYTES)
    data = {"first": first, "mostBytes": MOST_TABLE_BYTES, "tooLarge": _TOO_LARGE}
    page = html_of(Story("gradrace"), data, served=True, built_in=[*FORMULAS, "line"])

    @app.before_request
    def own_page_only() -> None:
        request, own = flask.request, f"http://{flask.request.host}"
        is_foreign = request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site")
        if request.origin not in (None, own) or (is_foreign and request.method != "GET"):
            flask.abort(403, "this server answers only its own page.")

    @app.after_request
    def not_in_frames(response: flask.Response) -> flask.Response:
        response.headers["Content-Security-Policy"] = "frame-ancestors 'none'"
        response.headers["X-Content-Type-Options"] = "nosniff"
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
        return {"error": _TOO_LARGE if error.code == 413 else error.description}, error.code or 400

    return app


def serve(problem: str, port: int, opens_browser: bool) -> None:
    """Until Ctrl-C. Port 0 is any free one."""
    first, worker = first_question(problem.strip()), Worker()
    try:
        try:
            server: Any = waitress.create_server(
                application(first, worker.ask),
                host=HOST,
                port=port,
                max_request_body_size=10 * _MOST_REQUEST_BYTES,
            )
        except OSError as error:
            raise InputError(f"cannot listen on port {port}: {error.strerror}.") from None
        address = f"http://{HOST}:{server.effective_port}/"
        print(f"The page is at {address}", "Ctrl-C stops it.", sep="\n", flush=True)
        if opens_browser:
            webbrowser.open(address)
        server.run()
    finally:
        worker.close()
