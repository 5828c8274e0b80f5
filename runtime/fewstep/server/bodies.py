"""Reading a request from HTTP, within limits. Large uploads wait on disk, in files that `cleanup` closes."""

import asyncio
import re
from contextlib import ExitStack
from tempfile import SpooledTemporaryFile
from typing import IO

from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import Message

from fewstep.errors import brief
from fewstep.request.sampling import MAX_STEPS
from fewstep.server.errors import ApiError, invalid
from fewstep.server.lanes import Lane
from fewstep.server.request import ImageRequest, json_fields
from fewstep.server.uploads import (
    DATA_URL,
    EDIT_FILES,
    MAX_FILES,
    Files,
    from_data_url,
    image_name,
    images_in,
    is_file_field,
    take_files,
)

MAX_JSON_BYTES = 1 << 20
MAX_EDIT_BYTES = 32 << 20
# A client that stalls for longer would keep a place in the queue from others.
CLIENT_SECONDS = 60
_SPOOL_BYTES = 1 << 20
# OpenAI's clients send a field for each item of a list, such as each timestep.
_MAX_FIELDS = MAX_STEPS + 100
_EDIT_FORMS = (
    "Send multipart/form-data with one file as image, at most one as mask, as ip_adapter_image and as each "
    "control_image[NAME], and the other fields as text; "
    f'or JSON with "images": [{DATA_URL}].'
)
# Parsing takes several times a body's size in memory, so large ones take turns.
_json_lane = Lane()


async def read_generation(limit: int, http: Request, cleanup: ExitStack) -> tuple[ImageRequest, Files]:
    """The `limit` is an edit's if the model has a ControlNet or an IP-Adapter to give pictures to."""
    fields, files = await _read(_limited(http, limit), cleanup)
    for name in files.keys() & EDIT_FILES:
        raise invalid(name, f"{name} is for editing. Send this request to /v1/images/edits.")
    return ImageRequest.of(fields), files


async def read_edit(http: Request, cleanup: ExitStack) -> tuple[ImageRequest, Files]:
    fields, files = await _read(_limited(http, MAX_EDIT_BYTES), cleanup)
    if "image" not in files:
        raise invalid("image", f"image is missing. {_EDIT_FORMS}")
    return ImageRequest.of(fields), files


async def _read(http: Request, cleanup: ExitStack) -> tuple[dict[str, object], Files]:
    is_form = http.headers.get("content-type", "").lower().startswith("multipart/")
    return await (_read_form if is_form else _read_json)(http, cleanup)


async def _read_form(http: Request, cleanup: ExitStack) -> tuple[dict[str, object], Files]:
    try:
        form = await http.form(max_files=MAX_FILES, max_fields=_MAX_FIELDS)
    except HTTPException as error:
        raise invalid(None, f"The form cannot be read ({error.detail.rstrip('.')}). {_EDIT_FORMS}") from None
    for _, value in form.multi_items():
        if isinstance(value, UploadFile):
            cleanup.enter_context(value.file)
    fields, files = dict[str, object](), dict[str, IO[bytes]]()
    lists, objects = dict[str, list[str]](), dict[str, dict[str, str]]()
    for key, value in form.multi_items():
        name = key.removesuffix("[]")  # how OpenAI's clients send a list
        is_url = isinstance(value, str) and key.endswith("[image_url]")  # a picture in their extra_body
        name = key.removesuffix("[image_url]") if is_url else name
        if (is_url or not isinstance(value, str)) != is_file_field(name) or name in files.keys() - {"image"}:
            raise invalid(None, f"{brief(key)} is out of place. {_EDIT_FORMS}")
        name = image_name(len(images_in(files))) if name == "image" else name
        if not isinstance(value, str):
            files[name] = value.file
        elif is_url:
            files[name] = _spooled(cleanup, from_data_url(name, {"image_url": value}))
        elif entry := re.fullmatch(r"(\w+)\[(.+)]", key):  # and how they send an object
            fields[entry[1]] = objects[entry[1]] = objects.get(entry[1], {}) | {entry[2]: value}
        elif name != key:
            fields[name] = lists[name] = [*lists.get(name, []), value]
        else:
            fields[key] = value
    return fields, files


async def _read_json(http: Request, cleanup: ExitStack) -> tuple[dict[str, object], Files]:
    def parse() -> tuple[dict[str, object], Files]:
        body.seek(0)
        fields = json_fields(body.read())
        body.close()
        return fields, {name: _spooled(cleanup, data) for name, data in take_files(fields)}

    body = _spooled(cleanup)
    async for chunk in http.stream():
        body.write(chunk)
    return parse() if body.tell() <= MAX_JSON_BYTES else await _json_lane.run(parse)


def _spooled(cleanup: ExitStack, data: bytes = b"") -> IO[bytes]:
    file = cleanup.enter_context(SpooledTemporaryFile(_SPOOL_BYTES))  # noqa: SIM115
    file.write(data)
    return file


def _limited(http: Request, limit: int) -> Request:
    """Starlette has such a limit, but its answer is plain text and gives no figure."""
    too_large = f"The body is over {limit:,} bytes, the most that this endpoint takes."
    if int(http.headers.get("content-length", 0)) > limit:
        raise ApiError(413, "too_large", too_large)
    deadline, received = asyncio.get_running_loop().time() + CLIENT_SECONDS, 0

    async def receive() -> Message:
        nonlocal received
        try:
            async with asyncio.timeout_at(deadline):
                message = await http.receive()
        except TimeoutError:
            raise ApiError(408, "timeout", f"The body did not arrive within {CLIENT_SECONDS} seconds.") from None
        received += len(message.get("body", b""))
        if received > limit:
            raise ApiError(413, "too_large", too_large)
        return message

    return Request(http.scope, receive)
