"""Edits from reference pictures over HTTP."""

import openai
import pytest

from tests.runtime.test_references import photo
from tests.server.clients import distance, file_of

OPTIONS = {"seed": 0, "num_inference_steps": 2, "max_sequence_length": 32}


@pytest.fixture(scope="module")
def bundle(models):
    return models.bundle("tiny:flux2-klein")


def test_several_pictures_from_the_openai_client(client, pipeline):
    pictures = [photo(70, 40), photo(32, 32)]
    answer = client.images.edit(image=list(map(file_of, pictures)), prompt="both", extra_body=OPTIONS)
    assert distance(answer.data[0].b64_json, pipeline.generate("both", image=pictures, **OPTIONS).images[0]) <= 1
    assert answer.usage.input_tokens_details.image_tokens == 4 * 2 + 2 * 2
    for count, more, message in [(5, {}, "at most 4"), (2, {"strength": 0.5}, "at most 1 with a mask or a strength")]:
        with pytest.raises(openai.BadRequestError, match=message):
            client.images.edit(image=[file_of(pictures[1])] * count, prompt="both", extra_body=more)


def test_a_thin_picture_is_refused_with_advice_that_works(client):
    with pytest.raises(openai.BadRequestError, match=r"image is read at 288x0; .* Crop or enlarge it"):
        client.images.edit(image=file_of(photo(300, 4)), prompt="a")
