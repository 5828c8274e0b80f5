"""What a client is told when its request fails."""

import traceback

from fewstep.errors import DeviceError, FewstepError, NonFiniteError, RequestError
from fewstep.server.logs import log


class Rejected(FewstepError):
    """A safety function refuses a prompt or a picture. The client is shown the message."""


class ApiError(FewstepError):
    """An HTTP status, and an error in OpenAI's shape."""

    def __init__(
        self, status: int, code: str, message: str, *, param: str | None = None, retry_after: int | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param, self.retry_after = status, code, param, retry_after

    def copy(self) -> "ApiError":
        """Return one to raise: an error that is raised again and again keeps every traceback."""
        return ApiError(self.status, self.code, str(self), param=self.param, retry_after=self.retry_after)

    @property
    def body(self) -> dict[str, object]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = {401: "authentication_error", 429: "rate_limit_error"}.get(self.status, kind)
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def invalid(param: str | None, message: str) -> ApiError:
    return ApiError(400, "invalid_request", message, param=param)


def explain(error: BaseException, *, from_device: bool = False) -> ApiError:
    """Return what the client may know about an error. What it may not, such as paths, goes to the log."""
    match error:
        case ApiError():
            return error
        case RequestError():
            return invalid(None, str(error))
        case Rejected():
            return ApiError(400, "moderation_blocked", str(error) or "The server's safety check refused this request.")
    # Only fewstep's messages, and a back end's, which never sees text, are known not to quote a prompt.
    from_backend = from_device and type(error).__module__ != "builtins"
    message = str(error) if isinstance(error, FewstepError) or from_backend else None
    stack = [f"{frame.filename}:{frame.lineno}" for frame in traceback.extract_tb(error.__traceback__)]
    log("error", error=type(error).__name__, message=message, stack=stack)
    if isinstance(error, NonFiniteError):
        return ApiError(500, "non_finite", str(error))
    if isinstance(error, DeviceError):
        return ApiError(503, "unavailable", "This server's device has failed. Try again on another.", retry_after=1)
    return ApiError(500, "internal_error", "The server could not make this picture. Its log has the cause.")
