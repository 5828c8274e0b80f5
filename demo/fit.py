"""A training loop with a time budget."""

from __future__ import annotations

import math
import random
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

Step = Callable[[], Tensor]

MUON_RATE = 0.01
ADAM_RATE = 0.002
WEIGHT_DECAY = 0.05
MOMENTUM = 0.95
WARMUP_STEPS = 50
STEPS_PER_ROUND = 5


class Optimizer:
    """Muon (Jordan et al., 2024) for the hidden matrices and Adam for the rest, safe to capture in a CUDA graph."""

    def __init__(self, model: nn.Module) -> None:
        self.parameters = list(model.parameters())
        device = self.parameters[0].device
        # Matrices of one shape are orthogonalized as one batch, since a small model is bound by kernel launches.
        groups: defaultdict[torch.Size, list[Tensor]] = defaultdict(list)
        others: list[Tensor] = []
        for name, parameter in model.named_parameters():
            hidden = parameter.ndim > 1 and ("block" in name or "layers" in name) and "bias" not in name
            (groups[parameter.shape] if hidden else others).append(parameter)
        self.groups = [(group, torch.stack(group).detach().flatten(2).zero_()) for group in groups.values()]
        # The rates are tensors so that a captured step sees them change.
        self.muon_rate = torch.zeros((), device=device)
        self.adam_rate = torch.zeros((), device=device)
        self.adam = torch.optim.Adam(
            others, lr=self.adam_rate, betas=(0.9, 0.99), fused=True, capturable=device.type == "cuda"
        )

    def scale_rates(self, scale: float) -> None:
        self.muon_rate.fill_(MUON_RATE * scale)
        self.adam_rate.fill_(ADAM_RATE * scale)

    def step(self, loss_of_batch: Step) -> Tensor:
        for parameter in self.parameters:
            parameter.grad = None
        with torch.autocast(self.muon_rate.device.type, torch.bfloat16, cache_enabled=False):
            loss = loss_of_batch()
        torch.autograd.backward(loss)
        nn.utils.clip_grad_norm_(self.parameters, 1.0)
        self.adam.step()
        with torch.no_grad():
            for group, momentum in self.groups:
                gradient = torch.stack([torch.zeros_like(p) if p.grad is None else p.grad for p in group]).flatten(2)
                momentum.lerp_(gradient, 1 - MOMENTUM)
                update = _orthogonalize(gradient.lerp(momentum, MOMENTUM))
                weights = torch.stack(group)
                change = self.muon_rate * (update.reshape(weights.shape) + WEIGHT_DECAY * weights)
                torch._foreach_sub_(group, list(change.unbind()))
        return loss.detach()


def fit(
    name: str, model: nn.Module, losses: Sequence[tuple[Step, float]], seconds: float, capture: bool, rate: float = 1
) -> None:
    """Train for `seconds` after the first step, and leave the moving average of the weights in `model`.

    Each of `losses` draws its own batch, and comes with its share of the steps. With `capture`, each is replayed
    as a CUDA graph, so it must keep its shapes and never wait for the device.
    """
    optimizer = Optimizer(model)
    steps: list[Step] = [partial(optimizer.step, loss) for loss, _ in losses]
    if capture:
        steps = _capture(steps)
    steps[0]()  # The first step loads kernels, which must not eat into the schedule.
    shares = [share for _, share in losses]
    weights = [parameter.detach() for parameter in optimizer.parameters]
    average = [weight.clone() for weight in weights]
    start, count, reports = time.monotonic(), 0, 0
    recent: list[float] = []
    while (elapsed := time.monotonic() - start) < seconds:
        progress = elapsed / seconds
        count += STEPS_PER_ROUND
        optimizer.scale_rates(rate * min(count / WARMUP_STEPS, 1.0, (1 - progress) / 0.7))
        recent.append(float(sum(step() for step in random.choices(steps, shares, k=STEPS_PER_ROUND))))
        if not math.isfinite(recent[-1]):
            raise FloatingPointError(f"The loss of the {name} is not finite at step {count}.")
        # The average spans about 2% of the steps so far, whatever the budget.
        torch._foreach_lerp_(average, weights, min(1.0, STEPS_PER_ROUND / (0.02 * count)))
        if progress > (reports + 1) / 11:
            print(f"{name}: step {count}, loss {sum(recent) / len(recent) / STEPS_PER_ROUND:.5f}", flush=True)
            reports, recent = reports + 1, []
    torch._foreach_copy_(weights, average)
    print(f"{name}: {count} steps in {time.monotonic() - start:.0f} s", flush=True)


def _orthogonalize(matrices: Tensor) -> Tensor:
    """Push every singular value towards 1 with five Newton-Schulz steps."""
    rows, columns = matrices.shape[1:]
    if rows > columns:
        return _orthogonalize(matrices.mT).mT * math.sqrt(rows / columns)
    x = (matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)).bfloat16()
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.float()


def _capture(steps: Sequence[Step]) -> list[Step]:
    def replay(graph: torch.cuda.CUDAGraph, loss: Tensor) -> Tensor:
        graph.replay()
        return loss.clone()

    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    replays: list[Step] = []
    for step in steps:
        with torch.cuda.stream(stream):
            for _ in range(2):  # Library handles and Adam's state must exist before the capture.
                step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            loss = step()
        replays.append(partial(replay, graph, loss))
    torch.cuda.synchronize()
    return replays
