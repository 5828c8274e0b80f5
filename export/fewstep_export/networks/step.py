"""The weighted sum that every sampler's step comes down to."""

from fewstep.sampling.plan import MAX_TERMS
from fewstep_export.graph import FLOAT32, GraphBuilder, Value
from fewstep_export.networks import BATCH


def step(channels: int, sides: tuple[int, int]) -> GraphBuilder:
    """`stacked` holds a batch of latents for each term, and `weights` a column for each picture."""
    ranges = {"batch": BATCH, "terms": (1, MAX_TERMS), "stacked_rows": (1, MAX_TERMS * BATCH[1])}
    graph = GraphBuilder("step", FLOAT32, latent_height=sides, latent_width=sides, **ranges)
    stacked = graph.input("stacked", ["stacked_rows", channels, "latent_height", "latent_width"])
    weights = graph.input("weights", ["terms", "batch"])
    # Not a MatMul, which GPUs would round to TF32.
    products = stacked.reshape(weights.dims(0, 2), -1) * weights.unsqueeze(2)
    latents = products.reduce("ReduceSum", 0, keepdims=False).reshape(weights.dims(1), stacked.dims(1, 4))
    graph.output("latents", latents, ["batch", channels, "latent_height", "latent_width"])
    graph.checksum(latents)
    return graph


def clip(channels: int, sides: tuple[int, int]) -> GraphBuilder:
    """The step of `clip_sample` that is not a sum. Other limits than 1 are a matter of the weights around it."""
    graph = GraphBuilder("clip", FLOAT32, batch=BATCH, latent_height=sides, latent_width=sides)
    shape: list[int | str] = ["batch", channels, "latent_height", "latent_width"]
    graph.output("result", graph.input("latents", shape).op("Clip", -1.0, 1.0), shape)
    return graph


def rescale(channels: int, sides: tuple[int, int]) -> GraphBuilder:
    """The step of `guidance_rescale` that is not a sum: the guided output, at the conditional one's deviation."""
    graph = GraphBuilder("rescale", FLOAT32, batch=BATCH, latent_height=sides, latent_width=sides)
    shape: list[int | str] = ["batch", channels, "latent_height", "latent_width"]
    guided, conditional = graph.input("guided", shape), graph.input("conditional", shape)
    graph.output("result", guided * (_variance(conditional) / _variance(guided)).op("Sqrt"), shape)
    return graph


def _variance(x: Value) -> Value:
    centred = x - x.reduce("ReduceMean", 1, 2, 3)
    return (centred * centred).reduce("ReduceMean", 1, 2, 3)


def blend(channels: int, sides: tuple[int, int]) -> GraphBuilder:
    """Inpainting: the sampler's latents inside the mask, and the noised image outside."""
    graph = GraphBuilder("blend", FLOAT32, batch=BATCH, latent_height=sides, latent_width=sides)
    shape: list[int | str] = ["batch", channels, "latent_height", "latent_width"]
    latents, outside = graph.input("latents", shape), graph.input("kept", shape)
    mask = graph.input("mask", ["batch", 1, "latent_height", "latent_width"])
    graph.output("blended", outside + mask * (latents - outside), shape)
    return graph
