"""Trains an adapter on a frozen model. Under `torch.distributed`, each process samples different batches."""

import logging
import random
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import comfy.model_management
import comfy.ops
import torch
from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP, VAE
from torch import distributed, nn

from ....layout.atomic_write import translate_os_errors
from ....layout.datasets.reader import read_dataset
from ....layout.errors import LayoutError
from ....layout.messages import Message
from ....layout.regions import EMPTY_LAYOUT, Layout
from ...comfyui.autograd import enable_backward, list_quantized_layers
from ...comfyui.notifications import notify_user
from ...models.registry import require_unet
from ...models.unet.introspection import get_context_dim, list_spatial_transformers
from ...models.unet.memory_estimation import estimate_activation_bytes
from ..adapter import CLASS_EMBEDDING_KEY, Adapter, LayoutDiffuseModel, Weights, initialize_weights
from ..instance_masks import BOX_MODE, AdapterConfig
from .config import TASK_PROMPTS_OFF, TASK_PROMPTS_WITH_IMAGE_TOKENS, TrainingConfig
from .dataset import DatasetIndex, EncodedDataset
from .denoising_loss import DenoisingLoss
from .model_fingerprint import compute_encoder_fingerprint
from .resume_checkpoint import OptimizerState, ResumeCheckpoint
from .run_fingerprint import compute_run_fingerprint
from .tensor_cache import DiskTensorCache

INITIAL_LOSS_SCALE = 1024.0

type ProgressCallback = Callable[[list[float]], None]
"""Called after each step with the losses of all completed steps."""


class TrainingResult(NamedTuple):
    adapter: Adapter
    losses: list[float]
    """The loss of every step, including the steps before the run was resumed."""
    new_step_count: int
    """The number of steps that this call trained."""
    summary: Message


def train_adapter(
    model: ModelPatcher,
    clip: CLIP,
    vae: VAE,
    dataset_directory: Path,
    adapter_path: Path,
    config: TrainingConfig,
    report_progress: ProgressCallback,
    layout: Layout = EMPTY_LAYOUT,
    initial_adapter: Adapter | None = None,
    warn: Callable[[Message], None] = logging.warning,
) -> TrainingResult:
    """Start or resume the run that saves to `adapter_path`, and train until it has `config.steps` steps in total.

    `layout` is only validated against the dataset's classes. `initial_adapter` has the initial weights of a new run.
    `warn` receives the warnings about the dataset, such as skipped annotations and images added since the last run.
    """
    require_unet(model, "LayoutDiffuse")
    transformers = list_spatial_transformers(model)
    checkpoint = ResumeCheckpoint(adapter_path)
    with _notify_on_cancel(checkpoint, config.steps):
        samples = read_dataset(
            dataset_directory,
            polygons_as_boxes=config.mode == BOX_MODE,
            warn=warn,
            known_class_names=checkpoint.class_names,
        )
        dataset_index = DatasetIndex(
            samples, config.mode, config.text, checkpoint.class_names, checkpoint.legacy_checksums
        )
        dataset_index.validate_layout(layout)
        fingerprint = compute_run_fingerprint(model, config, dataset_index, initial_adapter)
        image_paths = [image.path for image in dataset_index.images]
        for warning in checkpoint.update_fingerprint(fingerprint, image_paths, config.steps):
            warn(warning)

        class_names = dataset_index.class_names
        weights, optimizer_state = checkpoint.restore_state(
            _create_initial_weights(model, config, class_names, initial_adapter)
        )
        adapter_config = AdapterConfig(config.mode, checkpoint.background_attends_to_classes)
        adapter = Adapter(weights, class_names, adapter_config, get_context_dim(transformers))

        # Every edit of a connected layout executes the node again, so a completed run must return before any encoding.
        completed_steps = len(checkpoint.losses)
        if completed_steps >= config.steps:
            if _get_rank() == 0:
                checkpoint.restore_adapter_file(adapter)
            summary = Message(
                "training_already_complete",
                "No steps were trained: the run {run_name!r} already has {completed_steps:,} steps, and `steps` is "
                "{total_steps:,}. Increase `steps` to continue training.",
                run_name=adapter_path.stem,
                completed_steps=completed_steps,
                total_steps=config.steps,
            )
            return TrainingResult(adapter, checkpoint.losses, new_step_count=0, summary=summary)

        dataset_index.validate_images()
        checkpoint.update_encoder_fingerprint(compute_encoder_fingerprint(clip, vae))
        # The cache is in the output directory, because the system's temporary directory may be backed by RAM.
        with translate_os_errors(adapter_path.parent), tempfile.TemporaryFile(dir=adapter_path.parent) as cache_file:
            dataset = EncodedDataset(dataset_index.images, clip, vae, config.resolution, DiskTensorCache(cache_file))
            batch_shape = (config.batch_size, *dataset.max_latent_shape[1:])
            comfy.model_management.load_models_gpu([model], estimate_activation_bytes(model, transformers, batch_shape))
            with enable_backward(list_quantized_layers(model.model)):
                loop = _TrainingLoop(model, adapter, optimizer_state, checkpoint, config)
                adapter = loop.run_remaining_steps(dataset, report_progress)
        summary = Message(
            "training_complete",
            "Trained steps {first_step:,} to {last_step:,} on {image_count:,} images with {class_count:,} classes.",
            first_step=completed_steps + 1,
            last_step=config.steps,
            image_count=len(dataset_index.images),
            class_count=len(class_names),
        )
        return TrainingResult(
            adapter, checkpoint.losses, new_step_count=config.steps - completed_steps, summary=summary
        )


@contextmanager
def _notify_on_cancel(checkpoint: ResumeCheckpoint, total_steps: int) -> Iterator[None]:
    """A canceled node has no `ui` output, so a notice reports what was saved."""
    try:
        yield
    except comfy.model_management.InterruptProcessingException:
        if _get_rank() == 0:
            notify_user(checkpoint.describe_cancellation(total_steps))
        raise


def _get_rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def _create_initial_weights(
    model: ModelPatcher, config: TrainingConfig, class_names: Sequence[str], initial_adapter: Adapter | None
) -> Weights:
    """Return seeded random weights, or a float32 copy of `initial_adapter`'s with its classes in the given order."""
    with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        random_weights = initialize_weights(
            list_spatial_transformers(model),
            len(class_names),
            task_prompts=config.task_prompts != TASK_PROMPTS_OFF,
            image_tokens=config.task_prompts == TASK_PROMPTS_WITH_IMAGE_TOKENS,
        )
    if initial_adapter is None:
        return random_weights

    expected_shapes = {key: weight.shape for key, weight in random_weights.items()}
    actual_shapes = {key: weight.shape for key, weight in initial_adapter.weights.items()}
    if actual_shapes != expected_shapes or set(initial_adapter.class_names) != set(class_names):
        raise LayoutError(
            "initial_adapter_mismatch",
            "The adapter in `--start` does not match this run's model architecture, `task_prompts` ({task_prompts!r}) "
            "or {class_count:,} classes. Use the model, `task_prompts` and classes that it was trained with.",
            task_prompts=config.task_prompts,
            class_count=len(class_names),
        )
    null_class_id = len(class_names)
    source_class_ids = [*map(initial_adapter.class_names.index, class_names), null_class_id]
    return {
        key: (weight[source_class_ids] if key == CLASS_EMBEDDING_KEY else weight).float().clone()
        for key, weight in initial_adapter.weights.items()
    }


class _TrainingLoop:
    """Optimizes a copy of `adapter` with Adam. Create and run it within `enable_backward`."""

    def __init__(
        self,
        model: ModelPatcher,
        adapter: Adapter,
        optimizer_state: OptimizerState,
        checkpoint: ResumeCheckpoint,
        config: TrainingConfig,
    ) -> None:
        self._initial_adapter = adapter
        self._checkpoint = checkpoint
        self._config = config

        # Tensors created in inference mode cannot be trained, so the weights and the optimizer state are cloned.
        # The network has no model patcher, because dynamic VRAM would load its layers frozen.
        weights = {key: weight.clone() for key, weight in adapter.weights.items()}
        self._network = LayoutDiffuseModel(weights, comfy.ops.manual_cast).to(model.load_device).requires_grad_()
        self._parameters = dict(self._network.named_parameters())
        self._optimizer = torch.optim.Adam(self._parameters.values())
        if optimizer_state:
            state_by_index = {
                index: {name: value.clone() for name, value in optimizer_state[key].items()}
                for index, key in enumerate(self._parameters)
            }
            self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state_by_index})

        self._loss_module: nn.Module = DenoisingLoss(self._network, model, adapter.config)
        if distributed.is_initialized():
            self._loss_module = nn.parallel.DistributedDataParallel(self._loss_module)
        self._scaler = torch.amp.GradScaler(
            model.load_device.type, INITIAL_LOSS_SCALE, enabled=model.model.get_dtype_inference() == torch.float16
        )

    def run_remaining_steps(self, dataset: EncodedDataset, report_progress: ProgressCallback) -> Adapter:
        """Return the trained adapter. Completed steps are saved on any exception but a `LayoutError`."""
        losses = self._checkpoint.losses
        try:
            for step in range(len(losses), self._config.steps):
                comfy.model_management.throw_exception_if_processing_interrupted()
                losses.append(self._run_step(dataset, step))
                if len(losses) % self._config.save_every == 0:
                    self._save_checkpoint()
                report_progress(losses)
        except LayoutError:
            raise
        except BaseException:  # Cancellation, Ctrl+C, out of memory, or the exit of another process.
            self._save_checkpoint()
            raise
        self._save_checkpoint()
        return self._export_adapter()

    def _run_step(self, dataset: EncodedDataset, step: int) -> float:
        """Update the weights once, and return the loss."""
        # The seed depends on the step, so a resumed run samples the same batches and noise as an uninterrupted one.
        rng = random.Random(f"{self._config.seed} {step} {_get_rank()}")
        batch = dataset.sample_batch(rng, self._config.batch_size)
        loss = self._loss_module(batch, torch.Generator().manual_seed(rng.getrandbits(63)))
        if not loss.isfinite():
            raise LayoutError(
                "training_loss_not_finite",
                "The loss is {loss} at step {step:,}, with `learning_rate` {learning_rate}. Reduce `learning_rate`, "
                "and train with a different adapter name.",
                loss=loss.item(),
                step=step + 1,
                learning_rate=self._config.learning_rate,
            )
        self._optimizer.zero_grad()
        self._scaler.scale(loss).backward()
        self._optimizer.param_groups[0]["lr"] = self._config.compute_learning_rate(step)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        return loss.item()

    def _export_adapter(self) -> Adapter:
        weights = {key: weight.to("cpu", copy=True) for key, weight in self._network.state_dict().items()}
        return replace(self._initial_adapter, weights=weights)

    def _save_checkpoint(self) -> None:
        """Save on rank 0, if there are unsaved steps and the optimizer has applied at least one update."""
        has_unsaved_steps = self._checkpoint.saved_step_count < len(self._checkpoint.losses)
        if _get_rank() == 0 and self._optimizer.state and has_unsaved_steps:
            optimizer_state = {key: self._optimizer.state[parameter] for key, parameter in self._parameters.items()}
            self._checkpoint.save_state(self._export_adapter(), optimizer_state)
