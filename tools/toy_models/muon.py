"""The Muon optimizer. PyTorch's rejects convolutions and always uses bfloat16, which is very slow on most CPUs."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Return (batch, rows, columns) `matrices` with singular values near 1, by a quintic Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT).mT
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=3.4445)
    return matrices


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, orthogonalized in `compute_dtype`, with decoupled weight decay."""

    def __init__(
        self, parameters: Iterable[Tensor], lr: float, weight_decay: float, compute_dtype: torch.dtype = torch.float32
    ) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})
        self._compute_dtype = compute_dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            # Parameters of equal shape are orthogonalized as one batch, which is faster.
            parameters_by_shape = defaultdict(list)
            for parameter in group["params"]:
                parameters_by_shape[parameter.shape].append(parameter)
            for parameters in parameters_by_shape.values():
                self._update_parameters(parameters, group["lr"], group["weight_decay"])

    def _update_parameters(self, parameters: list[Tensor], learning_rate: float, weight_decay: float) -> None:
        directions = []
        for parameter in parameters:
            assert parameter.grad is not None
            momentum = self.state[parameter].setdefault("momentum", torch.zeros_like(parameter))
            momentum.lerp_(parameter.grad, 0.05)
            directions.append(parameter.grad.lerp(momentum, 0.95).flatten(1))
        updates = orthogonalize_matrices(torch.stack(directions).to(self._compute_dtype))
        # Matches the RMS of an Adam update, so that both optimizers take the same learning rate.
        update_scale = 0.2 * max(updates.shape[1:]) ** 0.5
        for parameter, update in zip(parameters, updates, strict=True):
            parameter.mul_(1 - learning_rate * weight_decay)
            parameter.sub_(update.reshape(parameter.shape), alpha=learning_rate * update_scale)
