"""FlashAttention-3 (Shah et al. 2024) in Pallas, for Hopper GPUs, on tokens that lie in several arrays.

cuDNN takes one array, so an image's tokens and a text's must be copied together and apart again. This reads and writes
each where it lies. One block stays on each multiprocessor. In it, one warpgroup fetches keys and values, and the
others each attend for 64 queries, so that one multiplies while another takes exponentials.
"""

import functools
import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import jax
import jax.extend.backend
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

# The tokens in a tile of queries, and in one of keys.
QUERIES, KEYS = 64, 128
# The copy engine moves tokens in eights, and fills what lies past an array's end with zeros.
COPIED_TOKENS = 8


class Tuning(NamedTuple):
    groups: int  # the warpgroups that attend
    registers: int  # for each of their threads
    slots: int  # the tiles of keys in shared memory, a power of two


BY_HEAD_SIZE = {64: Tuning(3, 160, 4), 128: Tuning(2, 232, 2)}


class _Ring(NamedTuple):
    """Tiles in shared memory, each with a barrier for its arrival and one for the end of its use."""

    tiles: Any
    filled: Any
    freed: Any


# As a function of its own, it is traced and lowered once for all of a network's blocks.
@functools.partial(jax.jit, static_argnames=("key_count", "scale"))
def attention(
    queries: Sequence[Any], keys: Sequence[Any], values: Sequence[Any], *, key_count: int, scale: float
) -> list[Any]:
    """Return a result for each part of the queries. Parts are (rows, tokens, heads, head size).

    Each part but the last must have whole tiles of `KEYS` tokens. Keys past `key_count` are ignored.
    """
    rows, _, heads, size = queries[0].shape
    dtype, tuning = queries[0].dtype, BY_HEAD_SIZE[size]
    query_count = sum(part.shape[1] for part in queries)
    multiprocessors = jax.extend.backend.get_default_device().core_count
    job = _Job(rows, heads, query_count, key_count, scale, tuning, multiprocessors)

    def tiles(count: int, tokens: int) -> Any:
        layout = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)
        return plgpu.SMEM((count, tokens, size), dtype, transforms=layout)

    own, each = tiles(tuning.groups, QUERIES), plgpu.Barrier(num_barriers=tuning.groups)
    barriers = (plgpu.Barrier(num_arrivals=count, num_barriers=tuning.slots) for count in (1, tuning.groups))
    ring = _Ring(tiles(tuning.slots, KEYS), *barriers)
    inputs = [[_copyable(part) for part in parts] for parts in (queries, keys, values)]
    (results,) = plgpu.kernel(
        functools.partial(_kernel, job),
        out_type=([jax.ShapeDtypeStruct(part.shape, dtype) for part in inputs[0]],),
        scratch_types=[ring, ring, own, each, own],
        grid=(job.blocks,),
        grid_names=("block",),
        num_threads=tuning.groups + 1,
        thread_name="group",
        compiler_params=plgpu.CompilerParams(
            approx_math=True, unsafe_no_auto_barriers=True, lowering_semantics=plgpu.LoweringSemantics.Lane
        ),
    )(*inputs)
    return [result[:, : part.shape[1]] for result, part in zip(results, queries, strict=True)]


def _copyable(part: Any) -> Any:
    return jnp.pad(part, [(0, 0), (0, -part.shape[1] % COPIED_TOKENS), (0, 0), (0, 0)])


class _Job(NamedTuple):
    """A task is one head's attention for a tile of queries in each warpgroup. Blocks take the tasks in rotation."""

    rows: int
    heads: int
    queries: int
    keys: int
    scale: float
    tuning: Tuning
    multiprocessors: int

    @property
    def steps(self) -> int:
        return math.ceil(self.keys / KEYS)

    @property
    def tasks_per_head(self) -> int:
        return math.ceil(self.queries / (self.tuning.groups * QUERIES))

    @property
    def tasks(self) -> int:
        return self.rows * self.heads * self.tasks_per_head

    @property
    def blocks(self) -> int:
        return min(self.multiprocessors, self.tasks)

    def own_tasks(self) -> Any:
        return lax.div(self.tasks - lax.axis_index("block") + self.blocks - 1, self.blocks)

    def locate(self, task: Any) -> tuple[Any, Any, Any]:
        """Return the row and the head of one of this block's tasks, and which of that head's it is."""
        index = lax.axis_index("block") + task * self.blocks
        head = lax.div(index, self.tasks_per_head)
        return lax.div(head, self.heads), lax.rem(head, self.heads), lax.rem(index, self.tasks_per_head)

    def slot(self, task: Any, step: Any) -> Any:
        return (task * self.steps + step) & (self.tuning.slots - 1)


def _kernel(job: _Job, queries: Any, keys: Any, values: Any, results: Any, *scratch: Any) -> None:
    fetches = lax.axis_index("group") == job.tuning.groups
    pl.when(fetches)(lambda: _fetch(job, [keys, values], scratch[:2]))
    pl.when(~fetches)(lambda: _attend(job, queries, results, *scratch))


def _on_tile(parts: Sequence[Any], row: Any, head: Any, first: Any, tokens: int, use: Callable[[Any], None]) -> None:
    """Call `use` with the tile that starts at the `first` token, in whichever part holds it."""
    starts = [*accumulate((part.shape[1] for part in parts[:-1]), initial=0), 2**30]
    for part, (start, stop) in zip(parts, pairwise(starts), strict=True):
        tile = part.at[row, pl.ds(first - start, tokens), head]
        pl.when((first >= start) & (first < stop))(functools.partial(use, tile))


def _fetch(job: _Job, sources: Sequence[Any], rings: Sequence[_Ring]) -> None:
    plgpu.set_max_registers(32, action="decrease")

    def fetch_step(task: Any, row: Any, head: Any, step: Any) -> None:
        # Backwards, so that the one tile that needs a mask comes before the loop in `_attend_to_all`.
        slot, first = job.slot(task, step), (job.steps - 1 - step) * KEYS
        for parts, ring in zip(sources, rings, strict=True):
            used = task * job.steps + step >= job.tuning.slots
            pl.when(used)(functools.partial(plgpu.barrier_wait, ring.freed.at[slot]))
            copy = functools.partial(plgpu.copy_gmem_to_smem, dst=ring.tiles.at[slot], barrier=ring.filled.at[slot])
            _on_tile(parts, row, head, first, KEYS, copy)

    @pl.loop(0, job.own_tasks())
    def _(task: Any) -> None:
        pl.loop(0, job.steps)(functools.partial(fetch_step, task, *job.locate(task)[:2]))


def _attend(
    job: _Job,
    queries: Any,
    results: Any,
    keys: _Ring,
    values: _Ring,
    query_tiles: Any,
    queries_filled: Any,
    result_tiles: Any,
) -> None:
    plgpu.set_max_registers(job.tuning.registers, action="increase")
    group, groups, tasks = lax.axis_index("group"), job.tuning.groups, job.own_tasks()
    query, result, filled = query_tiles.at[group], result_tiles.at[group], queries_filled.at[group]

    def on_own_tile(parts: Sequence[Any], task: Any, use: Callable[[Any], None]) -> None:
        row, head, index = job.locate(task)
        _on_tile(parts, row, head, (index * groups + group) * QUERIES, QUERIES, use)

    def fetch_queries(task: Any) -> None:
        on_own_tile(queries, task, lambda tile: plgpu.copy_gmem_to_smem(tile, query, filled))

    fetch_queries(0)

    @pl.loop(0, tasks)
    def _(task: Any) -> None:
        plgpu.barrier_wait(filled)
        mixed = _attend_to_all(job, task, query, keys, values)
        pl.when(task + 1 < tasks)(lambda: fetch_queries(task + 1))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        result[...] = mixed.astype(result.dtype)
        plgpu.commit_smem()
        on_own_tile(results, task, lambda tile: plgpu.copy_smem_to_gmem(result, tile))

    plgpu.wait_smem_to_gmem(0)


def _attend_to_all(job: _Job, task: Any, query: Any, keys: _Ring, values: _Ring) -> Any:
    """The online softmax. Each step scores a tile of keys, and weighs it while the tile before's values are mixed."""
    gain, slot = job.scale * math.log2(math.e), functools.partial(job.slot, task)
    score_type, sum_type = (plgpu.ACC((QUERIES, width), jnp.float32) for width in (KEYS, query.shape[1]))

    def score(step: Any, scores: Any, mix: Callable[[], None] | None = None) -> Any:
        plgpu.barrier_wait(keys.filled.at[slot(step)])
        plgpu.wgmma(scores, query, keys.tiles.at[slot(step)].transpose((1, 0)))
        if mix:
            mix()
        made = plgpu.wgmma_accumulator_load(scores, wait_n=1 if mix else 0)
        plgpu.barrier_arrive(keys.freed.at[slot(step)])
        return made

    def weigh(step: Any, scores: Any, peak: Any) -> tuple[Any, Any]:
        weights = jnp.exp2(scores * gain - _by_query(peak, scores))
        weights, total = lax.optimization_barrier((weights, weights.sum(1)))
        # This wait is a branch, which keeps the compiler from waiting for the mix before it takes the exponentials.
        plgpu.barrier_wait(values.filled.at[slot(step)])
        return weights, total

    def advance(step: Any, state: tuple[Any, ...]) -> tuple[Any, ...]:
        mixed, weights, peak, total = state

        def overlapped(sums: Any, scores: Any) -> tuple[Any, ...]:
            sums[...] = mixed
            made = score(step, scores, lambda: plgpu.wgmma(sums, weights, values.tiles.at[slot(step - 1)]))
            new_peak = jnp.maximum(peak, made.max(1) * gain)
            return *weigh(step, made, new_peak), new_peak, sums[...]

        new_weights, added, new_peak, mixed = pl.run_scoped(overlapped, sum_type, score_type)
        plgpu.barrier_arrive(values.freed.at[slot(step - 1)])
        fade = jnp.exp2(peak - new_peak)
        return mixed * _by_query(fade, mixed), new_weights.astype(query.dtype), new_peak, total * fade + added

    scores = pl.run_scoped(functools.partial(score, 0), score_type)
    if job.keys % KEYS:
        position = plgpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=plgpu.Layout.WGMMA)
        scores = jnp.where(position < job.keys % KEYS, scores, -jnp.inf)
    weights, total = weigh(0, scores, peak := scores.max(1) * gain)
    mixed = plgpu.layout_cast(jnp.zeros(query.shape, jnp.float32), plgpu.Layout.WGMMA)
    mixed, weights, _, total = lax.fori_loop(1, job.steps, advance, (mixed, weights.astype(query.dtype), peak, total))

    def mix_last(sums: Any) -> Any:
        sums[...] = mixed
        plgpu.wgmma(sums, weights, values.tiles.at[slot(job.steps - 1)])
        return sums[...]

    mixed = pl.run_scoped(mix_last, sum_type)
    plgpu.barrier_arrive(values.freed.at[slot(job.steps - 1)])
    return mixed * _by_query(1 / total, mixed)


def _by_query(vector: Any, like: Any) -> Any:
    return lax.broadcast_in_dim(vector, like.shape, [0])
