"""The search and the regression, on made-up trajectories whose best answer is known."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fewstep.sampling.plan import Evaluation, Plan
from fewstep_calibration.tune.recording import Recording
from fewstep_calibration.tune.regression import grams, regress
from fewstep_calibration.tune.search import Search


def recording(steps, turns, guidance_turns=None):
    """Euler steps whose conditional output, and its gap to the unconditional one, change only at the given steps."""
    random, guided = np.random.default_rng(0), guidance_turns is not None
    latent, gap = random.standard_normal((4, 512)), 0
    samples = {}
    for index in range(steps):
        samples["latent", index] = latent
        if index in turns:
            output = random.standard_normal(latent.shape)
        samples["conditional", index] = output
        if guided:
            gap = random.standard_normal(latent.shape) if index in guidance_turns else gap
            samples["unconditional", index] = output - gap
        latent = latent - (output + 3 * gap) / steps
    samples["latent", steps] = latent
    return Recording(Plan((), tuple(Evaluation(0.0, guided, (), ()) for _ in range(steps))), [], [], samples)


def test_it_finds_the_steps_at_which_the_output_changes():
    assert Search(recording(12, {0, 1, 7, 9})).best(4, 30) == ((0, False), (1, False), (7, False), (9, False))


def test_it_guides_only_where_the_unconditional_branch_says_something_new():
    choice = Search(recording(10, {0, 2, 5, 8}, {0, 5})).best(6, 30)
    assert choice == ((0, True), (2, False), (5, True), (8, False))


@settings(max_examples=15)
@given(st.integers(2, 8), st.booleans(), st.data())
def test_a_choice_starts_whole_and_spends_its_budget(steps, guided, data):
    budget = data.draw(st.integers(1 + guided, steps * (1 + guided) - 1))
    choice = Search(recording(steps, range(steps), range(steps) if guided else None)).best(budget, 30)
    assert choice[0] == (0, guided)
    assert budget - 1 <= sum(1 + whole for _, whole in choice) <= budget
    assert [index for index, _ in choice] == sorted({index for index, _ in choice})


def test_regression_equals_numpys_least_squares_on_one_picture():
    columns = np.random.default_rng(1).standard_normal((5, 1, 300))
    expected = np.linalg.lstsq(columns[:-1, 0].T, columns[-1, 0])[0]
    assert regress(grams(list(columns)))[0] == pytest.approx(expected, abs=1e-5)


def test_a_picture_that_went_astray_does_not_pull_the_weights():
    random = np.random.default_rng(2)
    a, b, noise = random.standard_normal((3, 8, 300))
    target = 2 * a - b + 0.01 * noise
    target[0] = -20 * a[0]
    assert regress(grams([a, b, target]))[0] == pytest.approx([2, -1], abs=0.01)


def test_terms_that_differ_by_less_than_fp16_rounding_get_no_large_weights():
    a, difference = np.random.default_rng(3).standard_normal((2, 4, 300))
    weights, _ = regress(grams([a, a + 1e-6 * difference, np.zeros_like(a), a + difference]))
    assert np.abs(weights).max() < 2  # plain least squares gives a million
