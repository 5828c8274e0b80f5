import re
import shutil
import weakref
from pathlib import Path

import msgspec
import numpy as np
import pytest
from PIL import Image

import fewstep
from fewstep.bundle import Bundle, describe_file
from fewstep.manifest.engines import SizeRange
from fewstep.manifest.plans import Coverage
from fewstep.metrics import psnr
from fewstep.request.planning import plan_for
from fewstep.request.settings import resolve
from fewstep.stages.executor import Executor
from fewstep_calibration.prompts import read_prompts, split_prompts
from fewstep_calibration.quality import compare
from fewstep_calibration.quantize import calibrate
from fewstep_calibration.tune import fitting, recording, tune, tuning
from fewstep_calibration.tune.examples import NEGATIVE_PROMPTS, examples
from fewstep_calibration.tune.recording import render
from fewstep_calibration.tune.report import notes
from fewstep_calibration.tune.search import Search
from tests.models import DEMO
from tests.variants import calibrated

SETTINGS = {"num_inference_steps": 8, "guidance_scale": 3.0, "max_sequence_length": 8}
SIZES = [(32, 32), (48, 32)]
PROMPTS = [f"<b>picture</b> number {number}" for number in range(12)]
SMALL = {"prompts": PROMPTS, "settings": SETTINGS, "sizes": SIZES[:1], "pictures": 4, "quick": True, "device": "cpu"}


def ignore(_):
    pass


def held_out_of(bundle, count, negatives=NEGATIVE_PROMPTS):
    covers = bundle.manifest.plans["fast"].covers
    return examples(bundle.manifest, SETTINGS, covers, split_prompts(PROMPTS), negatives, [], count).held_out


@pytest.fixture(scope="module")
def tuned(models, tmp_path_factory):
    bundle = shutil.copytree(models.bundle("tiny"), tmp_path_factory.mktemp("tuned") / "bundle")
    report = tune(bundle, PROMPTS, settings=SETTINGS, sizes=SIZES, pictures=16, device="cpu")
    # Opened from another place, since a bundle may move.
    with fewstep.load(bundle.rename(bundle.with_name("moved 猫")), device="cpu") as pipeline:
        yield pipeline, report


def test_the_reported_scores_are_those_of_generate(tuned):
    pipeline, report = tuned
    requests = [vars(picture) for picture in held_out_of(pipeline.bundle, 16)]
    made = [[pipeline.generate(**r | {"plan": plan}).images[0] for r in requests] for plan in ("fast", None)]
    assert compare(*made).each_psnr == pytest.approx(report.quality.each_psnr, abs=0.1)
    assert set(report.groups) == {"32x32", "48x32", "negative prompt", "no negative prompt"}


def test_a_plan_halves_the_passes_through_the_denoiser(tuned, monkeypatch):
    (pipeline, report), rows = tuned, []
    denoiser = pipeline.executor.program("denoiser")
    run = denoiser.run
    monkeypatch.setattr(denoiser, "run", lambda inputs: rows.append(len(inputs["latents"])) or run(inputs))
    pipeline.generate("a fox", plan="fast")
    assert (sum(rows), report.evaluations, report.reference_evaluations) == (8, 8, 16)


def test_a_request_takes_the_plans_settings_and_its_result_makes_it_again(tuned):
    pipeline, _ = tuned
    first = pipeline.generate("a fox", plan="fast")
    settings = vars(first.settings[0])
    assert settings.items() >= (SETTINGS | {"plan": "fast", "width": 32, "height": 32}).items()
    assert pipeline.generate(**settings).images[0] == first.images[0]


def test_previews_end_near_the_picture(tuned):
    previews = []
    result = tuned[0].generate(
        "a fox", seed=1, plan="fast", callback_on_step_end=lambda s: previews.extend(s.preview())
    )
    scores = [psnr(preview, result.images[0]) for preview in previews]
    assert scores[-1] > scores[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_inference_steps": 28}, "num_inference_steps is 28, .* only 8"),
        ({"guidance_scale": 3.5}, r"guidance_scale is 3.5, .* only 3\. "),
        ({"sampler": "heun"}, "sampler is heun, .* only euler"),
        ({"schedule": "even"}, "schedule is even"),
        ({"shift": 1.0}, "shift is 1.0, .* only 3.0"),
        ({"sigmas": [1, 0.5]}, "sigmas is given"),
        ({"image": Image.new("RGB", (32, 32))}, "image is given"),
        ({"skip_guidance_layers": [0]}, "skip_guidance_layers is given"),
        ({"max_sequence_length": 77}, "max_sequence_length is 77, .* only 8"),
        ({"width": 32, "height": 48}, "size is 32x48, .* only 32x32, 48x32"),
        ({"plan": "slow"}, "'slow'; it must be one of fast"),
    ],
)
def test_what_a_plan_does_not_cover_is_refused_by_name(tuned, options, message):
    with pytest.raises(fewstep.RequestError, match=message):
        tuned[0].prepare("a fox", **{"plan": "fast"} | options)


def test_the_page_has_curves_pictures_and_escaped_prompts(tuned):
    bundle = tuned[0].bundle
    page = bundle.path(bundle.manifest.plans["fast"].report).read_text(encoding="utf-8")
    assert len(set(re.findall(r'<circle [^>]*fill="(.+?)"', page))) >= 4
    assert page.count("<img") == 15
    assert "&lt;b&gt;picture" in page
    assert "<b>" not in page


def test_judged_pictures_share_nothing_with_fitted_ones(tuned):
    covers = Coverage((8,), (3, 9), (SizeRange((32, 32), (80, 80)),))
    sets = examples(tuned[0].bundle.manifest, {}, covers, split_prompts(PROMPTS), NEGATIVE_PROMPTS, [], 64)
    for field in ("prompt", "negative_prompt", "seed", "guidance_scale", "size"):
        fitted, judged = ({getattr(picture, field) for picture in pictures} - {"", None} for pictures in sets)
        assert judged
        assert not fitted & judged


@pytest.mark.parametrize(
    ("model", "sampler", "steps", "more"),
    [
        ("tiny", "euler", 24, {}),
        ("tiny", "heun", 4, {}),
        ("tiny", "dpmpp_2m", 6, {}),
        ("tiny:flux-dev", "euler", 6, {}),
        *(("tiny:sd15", sampler, 6, {}) for sampler in ("euler", "heun", "dpmpp_3m", "ddim", "pndm", "deis", "tcd")),
        ("tiny:sd15", "unipc", 6, {"guidance_rescale": 0.7}),
        ("tiny:sd15", "dpmpp_2m", 4, {"timesteps": [999, 700, 300, 50]}),
        ("tiny:sdxl", "euler", 6, {}),
        *(("tiny:ddpm-cifar10", sampler, 5, {"clip_sample": True}) for sampler in ("ddim", "heun")),
    ],
    ids=str,
)
def test_with_every_evaluation_a_fit_finds_the_sampler_and_its_previews_again(models, model, sampler, steps, more):
    options = {"sampler": sampler, "num_inference_steps": steps, "num_images_per_prompt": 2} | more
    with fewstep.load(models.bundle(model), device="cpu") as pipeline:
        if pipeline.bundle.manifest.encoders:
            options = {"prompt": "a fox", "guidance_scale": 3.0, "width": 64, "height": 64} | options
        fitted, judged = (pipeline.prepare(seed=seed, **options) for seed in (0, 2))
        reference = plan_for(pipeline.bundle, fitted[0])
        choice = tuple((index, reference.guided) for index in range(len(reference.evaluations)))
        (plan,) = fitting.fit(pipeline, recording.record(pipeline, fitted, ignore), choice, ignore).anchors.values()
        assert plan.can_run
        assert compare(*(render(pipeline, judged, [own] * 2, ignore) for own in (plan, reference))).worst_psnr > 50
        with pipeline.run(judged, plans=[plan] * 2) as ours, pipeline.run(judged) as theirs:
            previews = [[next(run) and next(run).preview()[0]] for run in (ours, theirs)]
        assert compare(*previews).psnr > 40


@pytest.mark.parametrize("sampler", ["pndm", "heun"])
def test_a_unet_is_compared_with_every_deterministic_sampler(models, tmp_path, monkeypatch, sampler):
    monkeypatch.setattr("fewstep_calibration.tune.plain.CONVERGED_STEPS", 8)
    bundle = shutil.copytree(models.bundle("tiny:sd15"), tmp_path / "bundle")
    settings = {"guidance_scale": 3.0, "sampler": sampler, "num_inference_steps": 4}
    report = tune(bundle, **SMALL | {"settings": settings, "sizes": [(64, 64)], "quick": False})
    plain = [p for p in report.points if p.method not in ("fitted plan", "full sampler")]
    assert {"euler", "heun", "dpmpp_2m", "ddim", "pndm"} <= {point.method for point in plain}
    assert not {"lcm", "ddpm", "euler_ancestral"} & {point.method for point in plain}
    assert report.quality.psnr > max(point.quality.psnr for point in plain if point.evaluations <= report.evaluations)
    assert "full sampler" not in [match.against for match in report.matches]


def test_every_method_is_also_scored_against_a_converged_solution(tuned):
    pipeline, report = tuned
    requests = [vars(picture) for picture in held_out_of(pipeline.bundle, 16)]
    ways = {"plan": "fast"}, {"sampler": "heun", "schedule": "even", "num_inference_steps": 30}
    made = [[pipeline.generate(**request | way).images[0] for request in requests] for way in ways]
    assert all(point.converged_psnr for point in report.points)
    assert report.points[1].converged_psnr == pytest.approx(compare(*made).psnr, abs=1)


def test_a_plain_sampler_that_does_as_well_is_named(bundle_copy, monkeypatch):
    # With every evaluation at the start, a plan knows nothing of the rest of the way.
    monkeypatch.setattr(Search, "best", lambda *_: tuple((index, True) for index in range(2)))
    report = tune(bundle_copy, **SMALL)
    (match,) = report.matches
    assert (match.against, match.steps) == ("full sampler", 4)
    assert f"`--sampler {match.sampler} --steps 4`" in notes(report)[0]
    assert notes(report)[0] in Path(report.page).read_text(encoding="utf-8")
    assert Bundle(bundle_copy).manifest.plans["fast"].fits[0].matched_by == match.sampler


def test_min_psnr_is_met_without_looking_at_the_held_out_pictures(bundle_copy, monkeypatch):
    tried, fit = {}, fitting.fit

    def noted(pipeline, recorded, choice, advance):
        fitted = fit(pipeline, recorded, choice, advance)
        tried[sum(1 + guided for _, guided in choice)] = fitted.quality.assured_psnr
        return fitted

    monkeypatch.setattr("fewstep_calibration.tune.trials.fit", noted)
    report = tune(bundle_copy, min_psnr=30, **SMALL)
    assert tried[max(cost for cost in tried if cost < report.evaluations)] < 30 <= tried[report.evaluations]
    monkeypatch.setattr(tuning, "render", lambda *arguments: [255 - picture for picture in render(*arguments)])
    spoiled = tune(bundle_copy, min_psnr=30, **SMALL)
    assert (spoiled.evaluations, spoiled.quality.different) == (report.evaluations, 1)
    assert "on the held-out ones" in notes(spoiled)[-1]
    with pytest.raises(fewstep.RequestError, match=r"No shorter plan reaches 99 dB; the best has \d+"):
        tune(bundle_copy, min_psnr=99, name="other", **SMALL)
    assert list(Bundle(bundle_copy).manifest.plans) == ["fast"]


def test_fitting_again_replaces_that_plan_alone(bundle_copy):
    for name, speedup in [("a", 2), ("b", 2), ("a", 4)]:
        tune(bundle_copy, name=name, speedup=speedup, **SMALL)
    assert {name: plan.fits[0].evaluations for name, plan in Bundle(bundle_copy).manifest.plans.items()} == {
        "a": 4,
        "b": 8,
    }
    assert len(list((bundle_copy / "derived").iterdir())) == 2


def test_tuning_holds_one_batchs_conditioning_and_encodes_each_prompt_once(bundle_copy, monkeypatch):
    encoded, contexts, held, run = [], [], [], Executor.run

    def watched(self, name, inputs):
        outputs = run(self, name, inputs)
        encoded.extend([inputs["ids"].tobytes()] if name == "t5" else [])
        contexts.extend([weakref.ref(outputs["context"])] if name == "conditioning" else [])
        held.append(sum(context() is not None for context in contexts))
        return outputs

    monkeypatch.setattr("fewstep.stages.prompts.CACHED_PROMPTS", 1)
    monkeypatch.setattr(Executor, "run", watched)
    tune(bundle_copy, **SMALL | {"prompts": list("abcdefgh"), "sizes": [(32, 32), (48, 32), (64, 32)]})
    assert len(encoded) == len(set(encoded)) == 6
    assert max(held) == 1


def test_negative_prompts_without_guidance_are_reported(bundle_copy):
    with pytest.warns(fewstep.IgnoredSettingWarning, match="negative_prompts has no effect"):
        tune(bundle_copy, **SMALL | {"settings": SETTINGS | {"guidance_scale": 1}}, negative_prompts=["blurry"])


def test_low_memory_mode_fits_the_same_plan(bundle_copy):
    settings = {"settings": SETTINGS | {"num_inference_steps": 3}}
    reports = [tune(bundle_copy, low_memory=low, **SMALL | settings) for low in (False, True)]
    assert reports[0].quality == reports[1].quality


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"settings": {"sampler": "lcm"}}, "lcm sampler adds fresh noise"),
        ({"settings": {"num_inference_steps": 1}}, "at least 2 steps"),
        ({"settings": {"num_inference_steps": 1000}}, "at most 200 evaluations"),
        ({"settings": {"seed": 1}}, "settings has seed"),
        *(({"speedup": speedup}, "above 1 and at most 8") for speedup in (1, -2, 9, np.nan, np.inf, "2")),
        ({"min_psnr": np.nan}, "min_psnr is nan"),
        ({"speedup": 2, "min_psnr": 30}, "only one"),
        *(({"name": name}, "name is") for name in ("", "../up", "a b", "-x", "a\n")),
        *(({"pictures": count}, f"pictures is {count}") for count in (0, None)),
        ({"prompts": ["one", "one"]}, "at least 2"),
        ({"prompts": "a fox"}, "list of strings"),
        ({"sizes": [(33, 32)]}, "multiple of"),
        ({"sizes": (32, 32)}, "give a list"),
        ({"sizes": [SizeRange((32, 32), (4096, 64))]}, "width is 4096"),
        ({"steps": [8, 1]}, "at least 2 steps"),
        *(({"steps": steps}, "steps is .* a list") for steps in ([0], 20)),
        ({"guidance": (9, 3)}, "the least scale and then"),
        ({"guidance": (1, 9)}, "Start above 1"),
        ({"guidance": (4, 9)}, "guidance_scale is 3.0; it must be within"),
        *(({"guidance": ends}, "guidance is") for ends in (7, (3,), (3, np.nan), (3, 5, 9))),
        ({"precision": "int8"}, "fewstep calibrate"),
    ],
    ids=str,
)
def test_mistakes_are_refused_before_the_model_loads(models, monkeypatch, options, message):
    monkeypatch.delattr(fewstep, "load")
    with pytest.raises(fewstep.FewstepError, match=message):
        tune(models.bundle("tiny"), **SMALL | options)


def test_a_bundle_that_cannot_take_the_plan_is_found_before_the_work(bundle_copy, monkeypatch):
    monkeypatch.delattr(fewstep, "load")
    (bundle_copy / "derived").touch()  # root may write anywhere, so a file in the way stands in for a read-only disk
    with pytest.raises(fewstep.FewstepError, match="derived"):
        tune(bundle_copy, **SMALL)


def test_a_packed_variant_is_not_scored_against_itself(models, tmp_path):
    bundle = Bundle(shutil.copytree(calibrated(models), tmp_path / "bundle"))
    bundle.update(lambda manifest: msgspec.structs.replace(manifest, packed="int8"))
    with pytest.raises(fewstep.RequestError, match="packed for int8"):
        tune(bundle.root, **SMALL)


@pytest.mark.parametrize(
    "damage", [lambda text: text[:50], lambda text: text.replace('["conditional",0,', '["conditional",9,')]
)
def test_a_damaged_plan_is_an_error_even_if_its_checksum_was_updated(tuned, tmp_path, damage):
    bundle = Bundle(shutil.copytree(tuned[0].bundle.root, tmp_path / "bundle"))
    fitted, (picture,) = bundle.manifest.plans["fast"], resolve(bundle.manifest, "", {"plan": "fast"})
    path = bundle.root / fitted.fits[0].anchors[0].file.path
    path.write_text(damage(path.read_text()))
    with pytest.raises(fewstep.BundleError, match=r"checksum|should have"):
        plan_for(bundle, picture)
    anchor = msgspec.structs.replace(fitted.fits[0].anchors[0], file=describe_file(bundle.root, path))
    fit = msgspec.structs.replace(fitted.fits[0], anchors=(anchor,))
    bundle.manifest.plans["fast"] = msgspec.structs.replace(fitted, fits=(fit,))
    with pytest.raises(fewstep.BundleError, match="fewstep tune"):
        plan_for(bundle, picture)


def test_a_plan_from_another_model_is_refused(tuned, models):
    other = Bundle(models.bundle("tiny", "fp16"))
    other.manifest.plans.update(tuned[0].bundle.manifest.plans)
    with pytest.raises(fewstep.BundleError, match="another model"):
        plan_for(other, resolve(other.manifest, "", {"plan": "fast"})[0])


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_a_plan_fitted_on_a_variant_is_judged_against_the_exported_precision(bundle_copy, precision):
    small = {"width": 32, "height": 32}
    calibrate(bundle_copy, precision, PROMPTS, min_psnr=None, pictures=2, settings=SETTINGS | small, device="cpu")
    report = tune(bundle_copy, precision=precision, **SMALL)
    (picture,) = held_out_of(Bundle(bundle_copy), 4)
    made = []
    for loading in ({"precision": precision, "plan": "fast"}, {}):
        with fewstep.load(bundle_copy, device="cpu", **loading) as pipeline:
            made.append(pipeline.generate(**vars(picture)).images[0])
    assert (report.precision, report.quality.psnr) == (precision, pytest.approx(psnr(*made)))


def test_xla_fits_the_plan_that_onnxruntime_does(bundle_copy):
    settings = {"settings": SETTINGS | {"num_inference_steps": 2}, "pictures": 2}
    scores = [tune(bundle_copy, backend=name, **SMALL | settings).quality.psnr for name in ("onnxruntime", "xla")]
    assert scores[0] == pytest.approx(scores[1], abs=0.05)


def test_on_the_demo_model_half_the_evaluations_keep_the_picture(models, tmp_path):
    bundle = shutil.copytree(models.bundle("demo"), tmp_path / "bundle")
    prompts = read_prompts(DEMO.with_name("prompts.txt"))
    tune(bundle, prompts, sizes=[(64, 64)], guidance=(7, 7), pictures=12, quick=True, device="cpu")
    with fewstep.load(bundle, device="cpu") as pipeline:
        ways = [{}, {"plan": "fast"}, {"num_inference_steps": 14}, {"num_inference_steps": 14, "sampler": "dpmpp_2m"}]
        full, *others = (pipeline.generate(split_prompts(prompts).held_out[-8:], seed=0, **way).images for way in ways)
    fitted, *plain = (compare(pictures, full).psnr for pictures in others)
    assert fitted >= max(30, max(plain) + 5)
