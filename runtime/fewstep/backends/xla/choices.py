"""Choosing between ways to compute one thing, by trying each on the device."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
import xxhash

from fewstep.io.caches import read_cache, write_cache
from fewstep.version import __version__

CACHE_FOLDER = "xla-choices"
# A candidate must take less than this share of the best earlier one's time, so that noise does not pick.
MARGIN = 0.97
ROUNDS, RUNS = 5, 3
# Launching a program takes longer than a small kernel does, so a trial's program repeats it on up to this much input.
REPEATED_BYTES, MAX_REPEATS = 2**27, 16


class Choice(NamedTuple):
    name: str
    candidates: Mapping[str, Callable[..., Any]]  # the first is known to work, and the others must agree with it
    tolerance: float  # of the length of the difference, over that of the first one's result


class Trial(msgspec.Struct):
    subject: str
    winner: str
    seconds: dict[str, float]
    rejected: dict[str, str]  # and why


# Applies one of the candidates to the arguments that follow.
Choose = Callable[..., Any]


class Chooser:
    """A `Choose` for use while tracing. It holds a trial for each new set of shapes, and keeps the result on disk."""

    def __init__(self, device: Any, compiler_options: Mapping[str, Any]) -> None:
        self._device, self._options, self._winners = device, dict(compiler_options), dict[str, str]()

    def __call__(self, choice: Choice, *arguments: Any) -> Any:
        if len(choice.candidates) == 1:
            return next(iter(choice.candidates.values()))(*arguments)
        shapes = (jax.typeof(x).str_short(True) for x in jax.tree.leaves(arguments) if isinstance(x, jax.Array))
        subject = f"{choice.name}: {' '.join(shapes)}"
        if subject not in self._winners:
            self._winners[subject] = self._winner(subject, choice, arguments)
        return choice.candidates[self._winners[subject]](*arguments)

    def _winner(self, subject: str, choice: Choice, arguments: Any) -> str:
        setting = self._device.device_kind, self._device.client.platform_version, jax.__version__, __version__
        name = f"{CACHE_FOLDER}/{xxhash.xxh3_64_hexdigest(repr((subject, *choice.candidates, setting)).encode())}.json"
        with suppress(msgspec.DecodeError):
            if (winner := msgspec.json.decode(read_cache(name), type=Trial).winner) in choice.candidates:
                return winner
        with jax.core.eval_context():  # these runs are no part of the program that is being traced
            trial = self._try(subject, choice, arguments)
        logging.getLogger(__name__).info("%s", trial)
        if not any("RESOURCE_EXHAUSTED" in reason for reason in trial.rejected.values()):  # memory may be free later
            write_cache(name, msgspec.json.encode(trial))
        return trial.winner

    def _try(self, subject: str, choice: Choice, arguments: Any) -> Trial:
        leaves, tree = jax.tree.flatten(arguments)
        noise = {
            at: jax.device_put(_noise(x, at), self._device) for at, x in enumerate(leaves) if isinstance(x, jax.Array)
        }
        repeats = min(math.ceil(REPEATED_BYTES / sum(x.nbytes for x in noise.values())), MAX_REPEATS)

        def compiled(candidate: Callable[..., Any]) -> Callable[[], Any]:
            @jax.jit
            def run(arrays: dict[int, Any]) -> Any:
                return candidate(*tree.unflatten(arrays.get(at, leaf) for at, leaf in enumerate(leaves)))

            # As separate arguments, the repeats cannot be merged.
            program = jax.jit(lambda each: list(map(run, each)), compiler_options=self._options)
            return lambda: program([noise] * repeats)

        (first, proven), *others = choice.candidates.items()
        runs, rejected = {first: compiled(proven)}, {}
        expected = runs[first]()[0]
        for name, candidate in others:
            try:
                error = float(_distance((run := compiled(candidate))()[0], expected))
            except Exception as failure:  # each library refuses a shape or a GPU in its own way
                rejected[name] = f"{type(failure).__name__}: {failure}"[:300]
                continue
            if error <= choice.tolerance:
                runs[name] = run
            else:
                rejected[name] = f"its result is {error:.2g} from that of {first}"
        seconds, winner = time_in_turns(runs), first
        for name in runs:
            winner = name if seconds[name] < MARGIN * seconds[winner] else winner
        return Trial(subject, winner, {name: each / repeats for name, each in seconds.items()}, rejected)


def time_in_turns(runs: Mapping[str, Callable[[], Any]]) -> dict[str, float]:
    """Return each one's shortest time. Several runs are queued at once, which hides the cost of launching them."""
    seconds = dict.fromkeys(runs, math.inf)
    for _ in range(ROUNDS):
        for name, run in runs.items():
            started = time.perf_counter()
            for _ in range(RUNS - 1):
                run()
            jax.block_until_ready(run())
            seconds[name] = min(seconds[name], (time.perf_counter() - started) / RUNS)
    return seconds


def _noise(like: Any, seed: int) -> Any:
    # Drawing millions of values would take longer than the trial. With a prime period, no two rows are equal.
    values = np.random.default_rng(seed).standard_normal(min(like.size, 1_000_003), np.float32)
    # Products of matrices stay near 1. Larger ones would let rounding decide a softmax, and candidates would disagree.
    deviation = 16 if like.dtype.itemsize == 1 else like.shape[1] ** -0.25 if like.ndim == 2 else 1
    return np.resize((values * deviation).astype(like.dtype), like.shape)


@jax.jit
def _distance(result: Any, expected: Any) -> Any:
    ours, theirs = (
        jnp.concatenate([x.astype(jnp.float32).ravel() for x in jax.tree.leaves(y)]) for y in (result, expected)
    )
    return jnp.linalg.norm(ours - theirs) / jnp.linalg.norm(theirs)
