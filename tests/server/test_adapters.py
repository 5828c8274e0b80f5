"""Control and IP-Adapter pictures over HTTP."""

import base64
import struct
import zlib

import pytest
from PIL import Image

from tests.adapters import controlled_bundle, drawn
from tests.server.clients import GENERATIONS, STEPS, distance, expected, file_of, generate

MAP, OTHER, FACE = drawn(1), drawn(2), drawn(3, 70, 80)
FIELDS = {"prompt": "a fox", "seed": 0, "num_inference_steps": STEPS}
SIZE = {"width": 96, "height": 64}


@pytest.fixture(scope="module")
def bundle(models):
    return controlled_bundle(models, "sd15")


def url(file):
    return {"image_url": "data:image/png;base64," + base64.b64encode(file).decode()}


def header_only(width, height):
    """A PNG whose pixels cannot be decoded."""
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return file_of(MAP)[:12] + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\1IDAT\0"


def test_data_urls_from_the_openai_client(client, pipeline):
    scales = {"controlnet_conditioning_scale": {"a": 0.5}, "control_guidance_end": 0.8, "ip_adapter_scale": 0.6}
    padded = file_of(OTHER) + bytes(1 << 20)  # past the limit of a request with no pictures
    pictures = {"control_image": {"a": url(file_of(MAP)), "b": url(padded)}, "ip_adapter_image": url(file_of(FACE))}
    answer = generate(client, "a fox", size="auto", extra=scales | pictures)
    options = {"control_image": {"a": MAP, "b": OTHER}, "ip_adapter_image": FACE, **scales, **SIZE}
    assert distance(answer.data[0].b64_json, expected(pipeline, "a fox", **options)[0]) <= 1


def test_an_edit_from_the_openai_client(client, pipeline):
    extra = FIELDS | {"control_image": {"a": url(file_of(MAP))}, "controlnet_conditioning_scale": {"a": 0.5}}
    answer = client.images.edit(image=file_of(OTHER), prompt="a fox", extra_body=extra)
    options = {"image": OTHER, "control_image": {"a": MAP}, "controlnet_conditioning_scale": 0.5, **SIZE}
    assert distance(answer.data[0].b64_json, expected(pipeline, "a fox", **options)[0]) <= 1


def test_a_form_holds_a_timestep_for_every_step(client):
    extra = {"timesteps": list(range(999, 0, -10)), "strength": 0.02, "sampler": "euler"}
    assert client.images.edit(image=file_of(MAP), prompt="a fox", extra_body=extra).data


def test_a_map_is_held_to_the_limit_at_the_size_that_it_gives(http):
    answer = http.post(GENERATIONS, json=FIELDS | {"control_image": {"a": url(header_only(2050, 2050))}})
    assert "cannot be read" in answer.json()["error"]["message"]  # rounded down to 2048, its size passed


def test_files_in_a_form(http, pipeline):
    files = {"control_image[b]": file_of(MAP), "ip_adapter_image": file_of(FACE)}
    answer = http.post(GENERATIONS, data=FIELDS | {"controlnet_conditioning_scale": "0.5"}, files=files).json()
    options = {"control_image": {"b": MAP}, "ip_adapter_image": FACE, "controlnet_conditioning_scale": 0.5, **SIZE}
    assert distance(answer["data"][0]["b64_json"], expected(pipeline, "a fox", **options)[0]) <= 1
    assert http.get("/v1/models").json()["data"][0]["controlnets"] == ["a", "b"]


@pytest.mark.parametrize(
    ("fields", "param", "message"),
    [
        ({"control_image": {"a": url(header_only(5000, 5000))}}, "control_image[a]", "at most 16,777,216 pixels"),
        ({"ip_adapter_image": url(header_only(20_000, 1))}, "ip_adapter_image", "16,384 on a side"),
        ({"control_image": {"a": url(header_only(3000, 3000))}}, "control_image[a]", "give a size to resize it"),
        ({"control_image": {"c": url(header_only(64, 64))}}, "control_image", "Choose from a, b"),
        ({"control_image": url(header_only(64, 64))}, "control_image", "by the name of its ControlNet"),
        ({"control_image": {"a": url(header_only(64, 64))}}, "control_image[a]", "cannot be read"),
        ({"control_image": {"a": url(file_of(Image.new("L", (64, 64)), "tiff"))}}, "control_image[a]", "PNG, JPEG"),
        ({"control_image": {"a": "demo/outline.png"}}, "control_image[a]", "fetches and stores no files"),
        ({"ip_adapter_image": "demo/outline.png"}, "ip_adapter_image", "fetches and stores no files"),
        ({"control_image": {str(name): None for name in range(9)}}, "control_image", "up to 8"),
        ({"images": [url(file_of(MAP))]}, "image", "/v1/images/edits"),
    ],
)
def test_refusals(http, fields, param, message):
    answer = http.post(GENERATIONS, json=FIELDS | fields)
    assert (answer.status_code, answer.json()["error"]["param"]) == (400, param)
    assert message in answer.json()["error"]["message"]
