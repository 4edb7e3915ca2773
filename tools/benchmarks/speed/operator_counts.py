"""Counts a sampling run's operators and synchronizations per step. Neither depends on the model's width.

On a GPU an operator is at least one kernel launch, and a synchronization makes Python wait for every queued kernel.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from unittest.mock import patch

import latent_preview
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..profiling import Workload

VALUE_READERS = frozenset(
    "item tolist cpu __bool__ __float__ __int__ __index__ equal allclose "  # noqa: SIM905
    "nonzero argwhere unique unique_consecutive masked_select bincount".split()
)
"""The tensor functions that return a value to Python, or whose output size depends on a value."""


class StepCounts(NamedTuple):
    """Means over the steps after the first, which also loads the model and builds the masks."""

    operators: Counter[str]
    """By name. An operator that only returns a view of an input is not counted."""
    synchronizations: Counter[str]
    """By name. A CPU cannot tell a host tensor from a device tensor, so there this is an upper bound."""


def _list_tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _collect_storages(values: Any) -> set[int]:
    return {tensor.untyped_storage()._cdata for tensor in _list_tensors(values)}


class _OperatorCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_view = _collect_storages(result) <= _collect_storages(args)
        if not is_view or (func._schema.is_mutable and torch.Tag.inplace_view not in func.tags):
            self.counts[func.overloadpacket.__name__] += 1
        return result


class _SynchronizationCounter(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__
        has_boolean_index = name == "__getitem__" and any(index.dtype == torch.bool for index in _list_tensors(args[1]))
        if (name in VALUE_READERS or has_boolean_index) and (args[0].is_cuda or not torch.cuda.is_available()):
            self.counts[name] += 1
        return func(*args, **(kwargs or {}))


def count_per_step(workload: Workload) -> StepCounts:
    """`workload` runs one KSampler of at least two steps."""
    operators, synchronizations = _OperatorCounter(), _SynchronizationCounter()
    snapshots: list[tuple[Counter[str], Counter[str]]] = []

    def record_step(*_: object) -> None:
        snapshots.append((operators.counts.copy(), synchronizations.counts.copy()))

    with patch.object(latent_preview, "prepare_callback", lambda *_, **__: record_step), operators, synchronizations:
        workload()
    step_count = len(snapshots) - 1
    return StepCounts._make(
        Counter({name: count / step_count for name, count in (last - first).items()})
        for first, last in zip(snapshots[0], snapshots[-1], strict=True)
    )


def format_count_table(counts: Mapping[str, StepCounts], reference_row: str) -> str:
    reference = counts[reference_row]
    lines = [f"{'per step':18}{'operators':>10}{'ratio':>8}{'synchronizations':>18}"]
    for row, (operators, synchronizations) in counts.items():
        ratio = operators.total() / reference.operators.total()
        lines.append(f"{row:18}{operators.total():10.0f}{ratio:8.2f}{synchronizations.total():18.1f}")
    return "\n".join(lines)
