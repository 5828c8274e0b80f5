"""The examples in docs/serving.md. test_triton.py runs Triton's."""

import pytest
from PIL import Image

from fewstep.server import Rejected
from tests.server.clients import example, expected


def test_the_client_example(server, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(example("OpenAI(").replace("http://127.0.0.1:8000", server.url), {})
    assert capsys.readouterr().out.split()[::2] == ["image_edit.partial_image"] * 2 + ["image_edit.completed"]


def test_the_safety_example(pipeline):
    exec(example("Rejected("), names := {})
    fine, refused = pipeline.prepare(["a fox", "my password"])
    assert names["check"](fine, expected(pipeline, "a fox")[0]) is None
    for arguments in (refused, None), (fine, Image.new("RGB", (8, 8))):
        with pytest.raises(Rejected):
            names["check"](*arguments)
