"""Optimization loops and steps that several of the toy models' trainers use."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

LOG_INTERVAL_STEPS = 100


def step_optimizers(optimizers: Iterable[torch.optim.Optimizer], learning_rate: float) -> None:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = learning_rate
        optimizer.step()


def train_one_cycle(
    module: nn.Module, compute_loss: Callable[[int], Tensor], *, step_count: int, log_label: str, fused: bool = False
) -> None:
    """Train `module` in place with Adam and a one-cycle schedule. `compute_loss` receives the step index."""
    optimizer = torch.optim.Adam(module.parameters(), betas=(0.9, 0.98), fused=fused)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=8e-3, total_steps=step_count, pct_start=0.1)
    for step in range(step_count):
        loss = compute_loss(step)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        if (step + 1) % LOG_INTERVAL_STEPS == 0:
            print(f"{log_label}: step {step + 1}, loss {loss.item():.5f}", flush=True)
