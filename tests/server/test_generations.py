"""A real server process, driven by the official client and compared with the library."""

import json
import subprocess
import sys

import numpy as np
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fewstep.server.request import RULES
from tests.server.clients import GENERATIONS, STEPS, distance, expected, generate, opened


def test_a_bare_prompt_gets_the_bundles_defaults_and_a_seed_that_repeats_it(client, pipeline):
    answer = client.images.generate(model="gpt-image-1", prompt="a fox", quality="high", user="someone", size="auto")
    (image,) = pipeline.generate("a fox", seed=answer.data[0].seed).images
    assert distance(answer.data[0].b64_json, image) == 0
    assert (answer.size, answer.output_format) == (f"{image.width}x{image.height}", "png")
    assert opened(answer.data[0].b64_json).info["fewstep"] == image.info["fewstep"]


@pytest.mark.parametrize(
    "extra",
    [{"negative_prompt": "雪 🦊"}, {"guidance_scale": 0}, {"sampler": "lcm"}, {"seed": 2**64 - 3}, {"plan": None}],
    ids=str,
)
def test_pictures_equal_the_librarys(client, pipeline, extra):
    answer = generate(client, "a red fox", n=3, size="48x32", extra=extra, response_format="b64_json")
    images = expected(pipeline, "a red fox", num_images_per_prompt=3, width=48, **extra)
    assert [distance(entry.b64_json, image) for entry, image in zip(answer.data, images, strict=True)] == [0, 0, 0]
    assert [entry.seed - extra.get("seed", 0) for entry in answer.data] == [0, 1, 2]


@pytest.mark.parametrize("name", ["jpeg", "webp"])
def test_formats_and_compression(client, name):
    best, small = (generate(client, "a fox", output_format=name, output_compression=c).data[0] for c in (100, 10))
    assert opened(best.b64_json).format == name.upper()
    assert len(small.b64_json) < len(best.b64_json)


def test_a_field_that_has_no_effect_is_named(client):
    answer = generate(client, "a fox", output_compression=50, partial_images=2)
    assert answer.ignored.keys() == {"output_compression", "partial_images"}


def test_the_answer_says_what_was_truncated(client, pipeline):
    prompt = "a fox " * 100
    cuts = pipeline.generate(prompt, num_inference_steps=1).truncated
    assert cuts
    assert generate(client, prompt).data[0].truncated == [
        {"encoder": cut.encoder, "negative": False, "text": cut.text} for cut in cuts
    ]


def test_streamed_previews_are_the_librarys_at_even_steps(client, pipeline):
    previews, options = [], {"num_inference_steps": 6}
    images = expected(
        pipeline,
        "a fox",
        num_images_per_prompt=2,
        callback_on_step_end=lambda s: previews.append(s.preview()),
        **options,
    )
    events = list(generate(client, "a fox", n=2, stream=True, partial_images=2, extra=options))
    assert [(event.type, event.image_index, getattr(event, "partial_image_index", None)) for event in events] == [
        *(("image_generation.partial_image", picture, index) for index in range(2) for picture in range(2)),
        *(("image_generation.completed", picture, None) for picture in range(2)),
    ]
    for event, image in zip(events, [*previews[1], *previews[3], *images], strict=True):
        assert np.array_equal(opened(event.b64_json), image)


@pytest.mark.parametrize(("asked", "sent"), [(0, 0), (8, STEPS - 1)])
def test_there_is_at_most_a_preview_a_step(client, asked, sent):
    events = list(generate(client, "a fox", stream=True, partial_images=asked))
    assert [event.partial_image_index for event in events[:-1]] == list(range(sent))
    assert events[-1].type == "image_generation.completed"


def test_models(client, bundle):
    (model,) = client.models.list()
    assert model == client.models.retrieve(bundle.name)
    assert "euler" in model.samplers
    assert all(generate(client, "a fox", extra={"sampler": sampler}).data for sampler in model.samplers)
    with pytest.raises(openai.NotFoundError, match=bundle.name):
        client.models.retrieve("other")


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"prompt": None}, "prompt", "prompt is missing"),
        ({"prompt": ["a", "b"]}, "prompt", "must be a string"),
        ({"prompt": "x" * 20_001}, "prompt", "20,000"),
        ({"prompt": "\ud83e"}, "prompt", "broken character"),
        ({"n": 11}, "n", "n is 11; it must be a whole number from 1 to 10"),
        ({"n": True}, "n", "n is True"),
        ({"size": "big"}, "size", "WIDTHxHEIGHT"),
        ({"size": "33x32"}, "size", "Try 32 or 48"),
        ({"size": "99999x99999"}, "size", "width is 99999"),
        ({"num_inference_steps": 101}, "num_inference_steps", "at most 100"),
        ({"timesteps": list(range(101, 0, -1))}, "timesteps", "101 steps; this server takes at most 100"),
        ({"num_inference_steps": 0}, "num_inference_steps", "num_inference_steps is 0"),
        ({"guidance_scale": float("nan")}, "guidance_scale", "guidance_scale is nan"),
        ({"seed": -1}, "seed", "seed is -1"),
        ({"sampler": "best"}, "sampler", "euler"),
        ({"plan": "../plan"}, "plan", "this bundle has none"),
        ({"loras": {"/lora.safetensors": 1}}, None, "LoRA"),
        ({"loras": ["ink"]}, "loras", "strength by its name"),
        ({"steps": 4}, None, "num_inference_steps"),
        ({"response_format": "url"}, "response_format", "b64_json"),
        ({"background": "transparent"}, "background", "opaque"),
        ({"output_format": "gif"}, "output_format", "png, jpeg or webp"),
        ({"stream": True, "partial_images": 9}, "partial_images", "0 to 8"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_field_is_explained_in_openais_shape(http, fields, param, words):
    response = http.post(GENERATIONS, content=json.dumps({"prompt": "a fox", **fields}))
    error = response.json()["error"]
    assert response.status_code == 400
    assert words in error.pop("message")
    assert error == {"type": "invalid_request_error", "param": param, "code": "invalid_request"}


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff\x00\xff", b"[" * 100_000], ids=lambda body: ascii(body[:4]))
def test_a_body_that_is_not_an_object_is_refused(http, body):
    response = http.post(GENERATIONS, content=body)
    assert response.status_code == 400
    assert '{"prompt"' in response.json()["error"]["message"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(http, encoding):
    body = '{"prompt": "café",\r\n"num_inference_steps": 1}\r\n'.encode(encoding)
    assert "café" in opened(http.post(GENERATIONS, content=body).json()["data"][0]["b64_json"]).info["fewstep"]


@pytest.mark.parametrize("chunked", [False, True])
def test_a_large_body_is_refused(http, chunked):
    body = b" " * (2**20 + 1)
    response = http.post(GENERATIONS, content=iter([body]) if chunked else body)
    assert (response.status_code, response.json()["error"]["code"]) == (413, "too_large")


def test_unknown_routes_answer_in_the_same_shape(http):
    answers = [http.post("/v1/chat/completions"), http.get(GENERATIONS)]
    assert [(a.status_code, a.json()["error"]["code"]) for a in answers] == [(404, "unknown_url"), (405, "unknown_url")]


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=3,
)


@given(st.dictionaries(st.sampled_from(list(RULES)), values, max_size=2))
def test_no_json_is_a_server_error(http, fields):
    body = json.dumps({"prompt": "a fox", "size": "32x32", "num_inference_steps": 1, **fields})
    assert http.post(GENERATIONS, content=body).status_code in (200, 400)


def test_metrics_and_logs_count_requests_and_quote_none(server, client, http):
    counts = [
        lambda: server.metric("fewstep_requests_total", outcome="ok"),
        lambda: server.metric("fewstep_requests_total", outcome="invalid") / 2,
        lambda: server.metric("fewstep_queue_seconds_count"),
        *(lambda s=s: server.metric("fewstep_stage_seconds_count", stage=s) for s in ("encode", "denoise", "output")),
    ]
    before = [count() for count in counts]
    request_id = generate(client, "a secret " * 50, extra={"negative_prompt": "secret"})._request_id
    http.post(GENERATIONS, json={"prompt": ["a secret"]})
    http.post(GENERATIONS + "?secret", json={"secret": "a secret"})
    assert [count() - was for count, was in zip(counts, before, strict=True)] == [1] * len(counts)
    (line,) = [event for event in server.events("request") if event["id"] == request_id]
    assert {"outcome": "ok", "n": 1, "width": 32, "steps": STEPS}.items() <= line.items()
    assert all(json.loads(line) for line in server.log.read_text().splitlines())
    assert "secret" not in server.log.read_text() + http.get("/metrics").text


def test_the_server_imports_no_training_library():
    heavy = "{'torch', 'diffusers', 'transformers', 'onnx'}"
    code = f"import sys, fewstep.server.standalone; sys.exit(bool({heavy} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
