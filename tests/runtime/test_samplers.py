"""Each sampler's trajectory against diffusers' scheduler, on a cheap stand-in for the network."""

import functools
import inspect
import json
from types import SimpleNamespace
from unittest import mock

import diffusers
import msgspec
import numpy as np
import pytest
import torch
from diffusers.pipelines.flux.pipeline_flux import calculate_shift
from hypothesis import given, settings
from hypothesis import strategies as st

from fewstep.errors import CheckpointError, RequestError
from fewstep.manifest.schedules import BetaSchedule, EdmSchedule, FlowSchedule, Solver
from fewstep.request.planning import sampler_plan
from fewstep.request.sampling import Sampling
from fewstep.sampling.catalog import SAMPLERS, grid_for, samplers_for, schedules_for
from fewstep.sampling.flow import default_shift
from fewstep.sampling.noise import Noise
from fewstep.sampling.plan import MAX_TERMS
from fewstep.sampling.starts import Strength
from fewstep_calibration.verify.schedulers import reference_scheduler
from fewstep_export.schedulers import (
    BETA_SCHEDULERS,
    EDM_SCHEDULERS,
    FLOW_MATCH_SAMPLERS,
    FLOW_SOLVERS,
    read_consistency_scheduler,
    read_diffusion_scheduler,
    read_flow_scheduler,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

SHAPE, SEED, GUIDANCE = (1, 4, 4, 4), 5, 3.0
SD = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
LINEAR_STEPS = {"clip_sample": False, "skip_prk_steps": True}
TRAINED = BetaSchedule(1000, (0.00085, 0.012), "scaled_linear", "epsilon", steps_offset=1)
ZERO_SNR = BetaSchedule(1000, (0.00085, 0.012), "scaled_linear", "v_prediction", zero_terminal_snr=True)
FLOW, EDM = FlowSchedule(1000, 3.0), EdmSchedule(1000, (0.002, 80.0), 0.5, 7.0, "epsilon", "karras")
SOLVER_FIELDS = ("order", "kind", "lower_order_final", "euler_at_final", "final_sigma")
FLOW_SIGMAS = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 3.0}


def plan_of(trained, sampler, schedule, clip_sample, steps, shift=1.0, strength=None, **options):
    """The first four are what export reads from a scheduler."""
    sampling = Sampling(
        num_inference_steps=steps,
        guidance_scale=GUIDANCE,
        sampler=sampler,
        schedule=schedule if schedule in schedules_for(trained, sampler) else "diffusers",
        shift=shift,
        clip_sample=clip_sample and SAMPLERS[sampler].clips,
        **options,
    )
    return sampler_plan(trained, sampling, True, strength)


def fake_network(x, timestep, conditional):
    """Smooth, not linear, and different at each timestep and in each branch."""
    return 0.6 * x + 0.3 * np.sin(np.roll(x, 1) + float(timestep) / 200 + conditional)


def our_trajectory(plan):
    noise = Noise(SEED)
    stored = {("noise", draw): noise.draw(SHAPE).astype(float) for draw in range(len(plan.sums))}

    def total(terms):
        return sum(term.weight * stored[term.source, term.index] for term in terms)

    x, visited = total(plan.start), []
    for index, evaluation in enumerate(plan.evaluations):
        visited.append(x)
        stored["latent", index] = x
        stored["conditional", index] = fake_network(x, evaluation.timestep, True)
        stored["unconditional", index] = fake_network(x, evaluation.timestep, False)
        for operation in evaluation.operations:
            stored["clip", index] = total(operation.operands["latents"]).clip(-1, 1)
        x = total(evaluation.terms)
    return [*visited, x]


def randn_in_fp32(*shape, dtype, randn=torch.randn, **options):
    return randn(*shape, **options).to(dtype)


def their_trajectory(scheduler, steps, eta):
    generator = torch.Generator().manual_seed(SEED)
    scheduler.set_timesteps(**steps if isinstance(steps, dict) else {"num_inference_steps": steps})
    accepted = inspect.signature(scheduler.step).parameters
    extra = {name: value for name, value in {"generator": generator, "eta": eta}.items() if name in accepted}
    x, visited = torch.randn(SHAPE, generator=generator) * getattr(scheduler, "init_noise_sigma", 1), []
    # With zero terminal SNR, Euler starts at sigma 4096, and a long step from there loses four of fp32's seven digits.
    # So the schedulers are given fp64, also where they cast to fp32.
    x = x.double()
    if hasattr(scheduler, "sigmas"):
        scheduler.sigmas = scheduler.sigmas.double()
    for timestep in scheduler.timesteps:
        visited.append(getattr(scheduler, "scale_model_input", lambda x, _: x)(x, timestep).numpy())
        conditional, unconditional = (fake_network(visited[-1], timestep, branch) for branch in (True, False))
        output = torch.tensor(unconditional + GUIDANCE * (conditional - unconditional))
        with mock.patch.object(torch, "float32", torch.float64), mock.patch.object(torch, "randn", randn_in_fp32):
            x = scheduler.step(output, timestep, x, **extra).prev_sample
    return [*visited, x.numpy()]


def assert_same_trajectory(plan, scheduler, steps, eta=0.0):
    """`steps` is a number, or the keywords of `set_timesteps`."""
    for ours, theirs in zip(our_trajectory(plan), their_trajectory(scheduler, steps, eta), strict=True):
        assert np.abs(ours - theirs).max() <= 1e-4 * np.abs(theirs).max(), (dict(scheduler.config), steps)


def checkpoint_of(name, config):
    """A test double of a checkpoint that holds only a scheduler."""
    return SimpleNamespace(scheduler_class=name, json=lambda _: config)


def saved(scheduler):
    return checkpoint_of(type(scheduler).__name__, json.loads(scheduler.to_json_string()))


def read(name, config, sampler=None):
    return read_diffusion_scheduler(checkpoint_of(name, config), {}, sampler)


def variations_of(kind, variations):
    return [each for each in variations if each.keys() <= inspect.signature(kind).parameters.keys()]


VARIATIONS = [
    {},
    {"prediction_type": "v_prediction"},
    {"timestep_spacing": "leading", "steps_offset": 1},
    {"timestep_spacing": "linspace"},
    {"timestep_spacing": "trailing", "prediction_type": "v_prediction"},
    {"use_karras_sigmas": True},
    {"use_karras_sigmas": True, "timestep_spacing": "leading", "steps_offset": 1},
    {"set_alpha_to_one": False},
    {"set_alpha_to_one": True},
    {"beta_schedule": "linear"},
    {"variance_type": "fixed_small"},
    {"rescale_betas_zero_snr": True, "prediction_type": "v_prediction", "timestep_spacing": "trailing"},
    {"clip_sample": True},
    {"clip_sample": True, "clip_sample_range": 2.5, "prediction_type": "v_prediction"},
    {"variance_type": "fixed_large", "timestep_spacing": "trailing"},
    {"beta_schedule": "squaredcos_cap_v2", "prediction_type": "v_prediction"},
    {"original_inference_steps": 100, "timestep_scaling": 0.01},
    {"prediction_type": "sample"},
    {"use_exponential_sigmas": True},
    {"use_exponential_sigmas": True, "beta_schedule": "linear"},
    {"use_beta_sigmas": True},
    {"use_beta_sigmas": True, "beta_start": 0.0001, "beta_end": 0.02, "prediction_type": "v_prediction"},
    {"use_karras_sigmas": True, "final_sigmas_type": "sigma_min"},
]
SOLVERS = [
    {"solver_order": 1},
    {"solver_order": 3},
    {"solver_type": "heun"},
    {"final_sigmas_type": "sigma_min"},
    {"final_sigmas_type": "sigma_min", "euler_at_final": True},
    {"final_sigmas_type": "sigma_min", "solver_type": "bh1", "solver_order": 3},
    {"final_sigmas_type": "sigma_min", "lower_order_final": False, "solver_order": 3},
    {"disable_corrector": [0, 3]},
]
SDE = [{"algorithm_type": "sde-dpmsolver++"} | each for each in [{}, *SOLVERS[1:4]]]
NO_SAMPLE = ("PNDMScheduler", "EulerAncestralDiscreteScheduler")  # diffusers' cannot take that prediction


@pytest.mark.parametrize("name", BETA_SCHEDULERS)
def test_diffusion_samplers(name):
    kind = getattr(diffusers, name)
    for variation in variations_of(kind, VARIATIONS + SOLVERS + SDE * name.startswith("DPM")):
        if name in NO_SAMPLE and "sample" in variation.values():
            continue
        # Told to end on the least sigma of a curve of one point, diffusers' DEIS and UniPC return their noise.
        returns_noise = name.startswith(("DEIS", "UniPC")) and any(key.startswith("use_") for key in variation)
        for steps in (1, 2, 7, 30)[returns_noise:]:
            scheduler = kind.from_config(SD | LINEAR_STEPS | variation)
            plan = plan_of(*read_diffusion_scheduler(saved(scheduler), {}, None), steps)
            assert_same_trajectory(plan, scheduler, steps)


@pytest.mark.parametrize("name", EDM_SCHEDULERS)
def test_edm_samplers(name):
    kind = getattr(diffusers, name)
    cosxl = {"prediction_type": "v_prediction", "sigma_schedule": "exponential", "sigma_data": 1.0, "sigma_max": 120}
    # diffusers' SDE fails at the third order, and gives NaN if it ends on the least sigma.
    for variation in variations_of(kind, [{}, cosxl, {"rho": 5}, *SOLVERS, SDE[0], SDE[2]]):
        for steps in (2, 7, 30):
            scheduler = kind(**variation)
            plan = plan_of(*read_diffusion_scheduler(saved(scheduler), {}, None), steps)
            assert_same_trajectory(plan, scheduler, steps)


@pytest.mark.parametrize("sampler", ["ddim", "tcd"])
@pytest.mark.parametrize("eta", [0.1, 0.3, 0.99])
def test_eta(sampler, eta):
    for variation in [{}, VARIATIONS[7], VARIATIONS[11], {"clip_sample": True}]:
        scheduler = reference_scheduler(diffusers.DDIMScheduler(**SD | {"clip_sample": False} | variation), sampler)
        for steps in (1, 4, 50):
            plan = plan_of(*read_diffusion_scheduler(saved(scheduler), {}, None), steps, eta=eta)
            assert_same_trajectory(plan, scheduler, steps, eta)


@pytest.mark.parametrize("sampler", samplers_for(FLOW))
def test_flow_samplers(sampler):
    for steps in (1, 2, 7, 30):
        scheduler = reference_scheduler(diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0), sampler)
        assert_same_trajectory(plan_of(FLOW, sampler, "diffusers", False, steps, 3.0), scheduler, steps)


@pytest.mark.parametrize("name", [*FLOW_MATCH_SAMPLERS, *FLOW_SOLVERS])
@pytest.mark.parametrize(
    "variation", [{}, {"stochastic_sampling": True}, {"use_dynamic_shifting": True}, {"solver_order": 3}], ids=str
)
def test_a_flow_checkpoints_scheduler_means_what_it_does_in_diffusers(name, variation):
    kind = getattr(diffusers, name)
    scheduler = kind.from_config(FLOW_SIGMAS if name in FLOW_SOLVERS else {"shift": 3.0}, **variation)
    read = read_flow_scheduler(saved(scheduler), None)
    if scheduler.config.get("use_dynamic_shifting"):
        scheduler.set_timesteps = functools.partial(scheduler.set_timesteps, mu=calculate_shift(1024))
    assert_same_trajectory(plan_of(*read, 6, default_shift(read.trained, 1024, 6)), scheduler, 6)


@pytest.mark.parametrize("sampler", ["euler", "heun", "dpmpp_2m", "dpmpp_3m_sde", "lcm", "tcd", "ddpm"])
@pytest.mark.parametrize("timesteps", [(999, 845, 730, 587, 443, 116, 13), (800,), (999, 0)], ids=len)
@pytest.mark.parametrize("variation", [VARIATIONS[2], VARIATIONS[11]], ids=["leading", "zero SNR"])
def test_timesteps_where_diffusers_has_them(sampler, timesteps, variation):
    scheduler = reference_scheduler(diffusers.DDIMScheduler(**SD, **variation, clip_sample=False), sampler)
    read = read_diffusion_scheduler(saved(scheduler), {}, None)
    if sampler != "heun" or variation is VARIATIONS[2]:  # diffusers' Heun drops a zero terminal SNR
        plan = plan_of(*read, len(timesteps), timesteps=timesteps)
        assert_same_trajectory(plan, scheduler, {"timesteps": list(timesteps)})


@pytest.mark.parametrize(("trained", "schedule"), [(TRAINED, "even"), (FLOW, "even"), (EDM, "diffusers")])
def test_a_schedules_own_timesteps_give_its_trajectory_with_every_sampler(trained, schedule):
    timesteps = {TRAINED: (999, 749, 499, 249), FLOW: (1000, 900, 750, 500), EDM: (999, 666, 333, 0)}[trained]
    for sampler in samplers_for(trained):
        plans = [plan_of(trained, sampler, schedule, False, 4, 3.0, timesteps=given) for given in (None, timesteps)]
        np.testing.assert_allclose(*map(our_trajectory, plans), atol=1e-5, err_msg=sampler)


@pytest.mark.parametrize("sigmas", [(14.615, 6.315, 2.181, 0.862, 0.113, 0.0), (20.0, 1.0, 0.029)], ids=len)
def test_sigmas_for_a_unet(sigmas):
    for variation in VARIATIONS[1:3]:
        scheduler = diffusers.EulerDiscreteScheduler(**SD, **variation)
        plan = plan_of(*read_diffusion_scheduler(saved(scheduler), {}, None), len(sigmas) - 1, sigmas=sigmas)
        assert_same_trajectory(plan, scheduler, {"sigmas": list(sigmas)})


def test_sigmas_for_unipc_on_a_flow():
    scheduler, sigmas = diffusers.UniPCMultistepScheduler(**FLOW_SIGMAS), (1.0, 0.8, 0.5, 0.1)
    plan = plan_of(FLOW, "unipc", "diffusers", False, 4, 3.0, sigmas=sigmas)
    assert_same_trajectory(plan, scheduler, {"sigmas": np.array(sigmas)})


@pytest.mark.parametrize("timesteps", [(22, 0), (39, 20, 5), (17,)])
def test_timesteps_for_a_consistency_model(timesteps):
    scheduler = diffusers.CMStochasticIterativeScheduler()
    plan = plan_of(*read_consistency_scheduler(saved(scheduler)), len(timesteps), timesteps=timesteps)
    assert_same_trajectory(plan, scheduler, {"timesteps": list(timesteps)})


@pytest.mark.parametrize("sampler", [name for name in samplers_for(FLOW) if grid_for(FLOW, name).at_sigmas])
@pytest.mark.parametrize("sigmas", [(1, 1 - 1e-8), (1, 1 - 1e-8, 0.5, 0.2), (0.9, 0.5, 0.5 - 1e-8, 0.2, 0.1)])
def test_levels_that_round_to_the_same_give_finite_weights(sampler, sigmas):
    plan = plan_of(FLOW, sampler, "diffusers", False, len(sigmas), 3.0, sigmas=sigmas)
    assert np.isfinite([term.weight for terms in plan.sums for term in terms]).all()


@settings(max_examples=150)
@given(st.data(), st.sampled_from([TRAINED, ZERO_SNR, FLOW, EDM]), st.integers(1, 120) | st.just(1000))
def test_any_request_gives_a_runnable_plan_or_is_refused(data, trained, steps):
    sampler = data.draw(st.sampled_from(samplers_for(trained)))
    schedule = data.draw(st.sampled_from(schedules_for(trained, sampler)))
    edit = data.draw(st.none() | st.builds(Strength, st.floats(0, 1), st.booleans(), st.booleans()))
    trained = msgspec.structs.replace(trained, solver=data.draw(st.builds(Solver, **dict.fromkeys(SOLVER_FIELDS, ...))))
    options = {name: data.draw(st.sampled_from([0, 0.3, 1])) for name in ("eta", "guidance_rescale")}
    if own := sorted(data.draw(st.sets(st.integers(1, 999), max_size=4)), reverse=True):
        sigmas = tuple(each / 1000 for each in own) if isinstance(trained, FlowSchedule) else (*own, 0)
        steps, options = len(own), options | data.draw(st.sampled_from([{"timesteps": tuple(own)}, {"sigmas": sigmas}]))
    try:
        plan = plan_of(trained, sampler, schedule, False, steps, 1.0, edit, **options)
    except RequestError:
        assert edit or steps > 50
        return
    for index, terms in enumerate(plan.sums):
        assert 0 < len(terms) <= MAX_TERMS
        assert all(np.isfinite(term.weight) and term.index <= index for term in terms)


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("LMSDiscreteScheduler", SD, "is LMSDiscreteScheduler; fewstep implements PNDMScheduler, DDPM"),
        ("PNDMScheduler", SD, "skip_prk_steps to False"),
        ("LCMScheduler", SD | {"thresholding": True}, "thresholding"),
        ("DPMSolverMultistepScheduler", SD | {"algorithm_type": "dpmsolver"}, "algorithm_type"),
        ("DPMSolverMultistepScheduler", SD | {"use_lu_lambdas": True}, "use_lu_lambdas"),
        ("UniPCMultistepScheduler", SD | {"predict_x0": False}, "predict_x0"),
        ("EDMDPMSolverMultistepScheduler", {"thresholding": True}, "thresholding"),
    ],
)
def test_other_schedulers_are_refused_until_a_sampler_is_named(name, config, message):
    with pytest.raises(CheckpointError, match=f"{message}.*--sampler"):
        read(name, config)
    assert read(name, config, "euler").sampler == "euler"


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("EulerDiscreteScheduler", SD | {"prediction_type": "flow_prediction"}, "prediction_type"),
        ("EulerDiscreteScheduler", SD | {"beta_schedule": "sigmoid"}, "beta_schedule"),
        ("EulerDiscreteScheduler", SD | {"beta_end": 2}, "the betas are"),
        ("EulerDiscreteScheduler", SD | {"trained_betas": [0.1]}, "trained_betas"),
        ("EulerDiscreteScheduler", SD | {"timestep_type": "continuous"}, "timestep_type"),
        ("EulerDiscreteScheduler", SD | {"rescale_betas_zero_snr": True}, "needs v_prediction"),
        ("ScoreSdeVeScheduler", {}, "is ScoreSdeVeScheduler"),
    ],
)
def test_other_noise_schedules_are_refused_with_no_advice_to_name_a_sampler(name, config, message):
    for sampler in (None, "euler"):
        with pytest.raises(CheckpointError, match=message) as refusal:
            read(name, config, sampler)
        assert "--sampler" not in str(refusal.value)


def test_a_flow_models_solver_must_have_flow_sigmas():
    for config, message in [({}, "prediction_type"), (FLOW_SIGMAS | {"use_karras_sigmas": True}, "use_karras_sigmas")]:
        with pytest.raises(CheckpointError, match=message):
            read_flow_scheduler(checkpoint_of("UniPCMultistepScheduler", config), None)
