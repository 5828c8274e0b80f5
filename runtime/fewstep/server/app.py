"""The routes."""

from collections.abc import Awaitable, Callable
from functools import partial
from importlib import resources

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from fewstep.errors import brief
from fewstep.server.access import PAGE_FILES, Access
from fewstep.server.bodies import MAX_EDIT_BYTES, MAX_JSON_BYTES, read_edit, read_generation
from fewstep.server.errors import ApiError
from fewstep.server.exchange import Exchange
from fewstep.server.logs import log, new_request_id
from fewstep.server.responses import error_response, json_response
from fewstep.server.service import Service

# The page may load its own files and nothing else, and no other site may frame it.
_PAGE_POLICY = "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"


def create_app(service: Service, access: Access) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    held: set[Exchange] = set()  # the requests that count toward max_queue
    generation_bytes = MAX_EDIT_BYTES if service.takes_pictures else MAX_JSON_BYTES

    def guarded(inner: ASGIApp) -> ASGIApp:
        async def guard(scope: Scope, receive: Receive, send: Send) -> None:
            path = scope.get("path", "").removeprefix(scope.get("root_path", "")) or "/"
            refusal = access.refusal(path, Headers(scope=scope)) if scope["type"] == "http" else None
            if not refusal:
                return await inner(scope, receive, send)
            response = error_response(refusal)
            response.headers["x-request-id"] = request_id = new_request_id()
            service.metrics.outcomes["unauthorized"].inc()
            log("request", id=request_id, outcome="unauthorized", code=refusal.code)
            await response(scope, receive, send)

        return guard

    app.add_middleware(guarded)

    @app.post("/v1/images/generations")
    async def generations() -> Response:
        return Exchange(service, held, "image_generation", partial(read_generation, generation_bytes))

    @app.post("/v1/images/edits")
    async def edits() -> Response:
        return Exchange(service, held, "image_edit", read_edit)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [service.description]})

    @app.get("/v1/models/{name}")
    async def model(name: str) -> Response:
        if name != service.name:
            message = f"There is no model {brief(name)}; this server has {service.name!r}."
            return error_response(ApiError(404, "model_not_found", message, param="model"))
        return json_response(service.description)

    @app.get("/health")
    async def health() -> Response:
        return json_response({"alive": service.alive}, 200 if service.alive else 503)

    @app.get("/ready")
    async def ready() -> Response:
        return json_response({"ready": service.ready}, 200 if service.ready else 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    for path, (name, media_type) in PAGE_FILES.items():
        app.add_route(path, _page_file(name, media_type))

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"{request.method} {brief(request.url.path)}: {error.detail}. See POST /v1/images/generations."
        response = error_response(ApiError(error.status_code, "unknown_url", message))
        response.headers.update(error.headers or {})
        return response

    return app


def _page_file(name: str, media_type: str) -> Callable[[Request], Awaitable[Response]]:
    content = (resources.files(__package__) / "page" / name).read_bytes()

    async def answer(request: Request) -> Response:
        return Response(content, media_type=media_type, headers={"content-security-policy": _PAGE_POLICY})

    return answer
