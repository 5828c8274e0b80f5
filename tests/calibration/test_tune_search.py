"""The search and the regression, on made-up trajectories whose best answer is known."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fewstep.sampling.plan import Evaluation, Plan
from fewstep_calibration.tune.bands import BANDS, gains, sample
from fewstep_calibration.tune.recording import Recording
from fewstep_calibration.tune.regression import grams, regress
from fewstep_calibration.tune.search import Search, Strategy

MIXED = Strategy(skips_guidance=True)


def recording(steps, turns, guidance_turns=None):
    """Euler steps whose conditional output, and its gap to the unconditional one, change only at the given steps."""
    random, guided = np.random.default_rng(0), guidance_turns is not None
    latent, gap = random.standard_normal((4, 1, 512)), 0
    scales = np.array([2.0, 4, 6, 9])
    samples = {}
    for index in range(steps):
        samples["latent", index] = latent
        if index in turns:
            output = random.standard_normal(latent.shape)
        samples["conditional", index] = output
        if guided:
            gap = random.standard_normal(latent.shape) if index in guidance_turns else gap
            samples["unconditional", index] = output - gap
        latent = latent - (output + (scales[:, None, None] - 1) * gap) / steps
    samples["latent", steps] = latent
    plan = Plan((), tuple(Evaluation(0.0, guided, (), ()) for _ in range(steps)))
    return Recording([SimpleNamespace(guidance_scale=scale, shift=1) for scale in scales], [plan] * 4, [], samples)


def weights(*columns):
    return regress(grams([column[:, None] for column in columns]), np.ones((len(columns[0]), 1))).weights[0]


def test_it_finds_the_steps_at_which_the_output_changes():
    assert Search(recording(12, {0, 1, 7, 9})).best(4, MIXED) == ((0, False), (1, False), (7, False), (9, False))


def test_it_guides_only_where_the_unconditional_branch_says_something_new():
    search = Search(recording(10, {0, 2, 5, 8}, {0, 5}))
    assert search.best(6, MIXED) == ((0, True), (2, False), (5, True), (8, False))
    assert [guided for _, guided in search.best(6, Strategy())] == [True] * 3
    assert sorted(guided for _, guided in search.best(7, Strategy())) == [False, True, True, True]


@settings(max_examples=15)
@given(st.integers(2, 8), st.booleans(), st.data())
def test_a_choice_starts_whole_and_spends_its_budget(steps, guided, data):
    budget = data.draw(st.integers(1 + guided, steps * (1 + guided) - 1))
    choice = Search(recording(steps, range(steps), range(steps) if guided else None)).best(
        budget, Strategy(30, data.draw(st.booleans()))
    )
    assert choice[0] == (0, guided)
    assert budget - 1 <= sum(1 + whole for _, whole in choice) <= budget
    assert [index for index, _ in choice] == sorted({index for index, _ in choice})


def test_regression_is_near_numpys_least_squares_on_one_picture():
    columns = np.random.default_rng(1).standard_normal((5, 1, 300))
    columns[-1] = 0.01 * columns[-1] + columns[0] - 3 * columns[2]
    assert weights(*columns) == pytest.approx(np.linalg.lstsq(columns[:-1, 0].T, columns[-1, 0])[0], abs=2e-3)


def test_a_picture_that_went_astray_does_not_pull_the_weights():
    a, b, noise = np.random.default_rng(2).standard_normal((3, 8, 300))
    target = 2 * a - b + 0.01 * noise
    target[0] = -20 * a[0]
    assert weights(a, b, target) == pytest.approx([2, -1], abs=0.01)


def test_large_weights_are_taken_only_where_they_pay():
    a, difference, noise = np.random.default_rng(3).standard_normal((3, 4, 300))
    columns = a, a + 1e-4 * difference, np.zeros_like(a)
    assert weights(*columns, a + difference + 0.1 * noise)[1] == pytest.approx(1e4, rel=0.05)
    assert np.abs(weights(*columns, a + 0.05 * difference + noise)).max() < 2  # plain least squares gives 500


@given(st.integers(1, 5), st.integers(1, 5), st.integers(1, 4))
def test_a_sample_keeps_the_mean_product_of_two_latents(down, across, channels):
    a, b = np.random.default_rng(4).standard_normal((2, 3, channels, 32 * down, 32 * across), np.float32)
    assert (sample(a) * sample(a + b)).sum((1, 2)) == pytest.approx((a * (a + b)).mean((1, 2, 3)), abs=0.2)


def test_early_errors_count_most_in_the_bands_that_will_grow():
    noise = np.random.default_rng(5).standard_normal((4, 3, 32, 32), np.float32)
    flat = np.broadcast_to(noise[:, :, :1, :1], noise.shape) + 0.1 * noise
    assert gains(sample(noise), sample(flat)).argmax() == BANDS - 1
    assert gains(sample(flat), sample(flat)) == pytest.approx(1)
