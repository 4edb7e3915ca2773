"""Train a LayoutDiffuse adapter without a workflow. Run it again to resume. Under torchrun it uses every process."""

import argparse
import os
import signal
import tempfile
from dataclasses import fields
from pathlib import Path

import torch

from .comfyui.in_process import get_device_flags, load_checkpoint, load_comfyui, load_nodes
from .paths import TOY_UNET

LOG_INTERVAL_STEPS = 50


def _initialize_process_group() -> None:
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    # NCCL is not available on Windows.
    has_nccl = torch.cuda.is_available() and torch.distributed.is_nccl_available()
    torch.distributed.init_process_group("nccl" if has_nccl else "gloo")


def _parse_arguments() -> argparse.Namespace:
    """Parse the command line, which has one option per field of `TrainingConfig`. ComfyUI must be loaded."""
    from layout_control.patches.layoutdiffuse.instance_masks import MODES
    from layout_control.patches.layoutdiffuse.training.config import TASK_PROMPTS, TrainingConfig
    from layout_control.patches.layoutdiffuse.training.dataset import TEXT_MODES

    parser = argparse.ArgumentParser(prog="run train", description=__doc__)
    parser.add_argument("--checkpoint", type=Path, default=TOY_UNET, help="default: the toy UNet")
    dataset_group = parser.add_mutually_exclusive_group(required=True)
    dataset_group.add_argument("--folder", type=Path, help="a directory of annotated images, such as COCO or YOLO")
    dataset_group.add_argument("--shapes", type=int, metavar="N", help="generate N scenes of the toy UNet's shapes")
    parser.add_argument("--out", type=Path, required=True, help="the adapter's .safetensors file")
    parser.add_argument("--start", type=Path, help="an adapter with the same classes, for the initial weights")
    choices_by_field = {"mode": MODES, "text": TEXT_MODES, "task_prompts": TASK_PROMPTS}
    for field in fields(TrainingConfig):
        parser.add_argument(
            f"--{field.name.replace('_', '-')}",
            type=type(field.default),
            default=field.default,
            choices=choices_by_field.get(field.name),
            help="default: %(default)s",
        )
    return parser.parse_args()


def main() -> None:
    is_distributed = "RANK" in os.environ
    if is_distributed:
        _initialize_process_group()
    load_comfyui("--use-pytorch-cross-attention", *get_device_flags())
    load_nodes()
    from comfy.model_management import InterruptProcessingException, interrupt_current_processing
    from layout_control.layout.datasets.reader import summarize_dataset_warnings
    from layout_control.layout.errors import LayoutError
    from layout_control.layout.messages import Message
    from layout_control.patches.layoutdiffuse.serialization import load_adapter
    from layout_control.patches.layoutdiffuse.training.config import TrainingConfig
    from layout_control.patches.layoutdiffuse.training.trainer import train_adapter

    from .toy_models.unet.coco_export import write_dataset

    args = _parse_arguments()
    config = TrainingConfig(**{field.name: getattr(args, field.name) for field in fields(TrainingConfig)})
    pending_warnings: list[Message] = []

    def report_progress(losses: list[float]) -> None:
        for warning in summarize_dataset_warnings(pending_warnings):
            print(warning)
        pending_warnings.clear()
        if len(losses) % LOG_INTERVAL_STEPS == 0 or len(losses) == config.steps:
            recent_losses = losses[-LOG_INTERVAL_STEPS:]
            print(f"step {len(losses)}: loss {sum(recent_losses) / len(recent_losses):.5f}", flush=True)

    # Set ComfyUI's interrupt flag, as Cancel does, so that training stops between optimizer steps and not during one.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: interrupt_current_processing())
    with tempfile.TemporaryDirectory() as temporary_directory, torch.inference_mode():
        try:
            dataset_directory = args.folder or write_dataset(Path(temporary_directory, "shapes"), args.shapes)
            initial_adapter = load_adapter(args.start) if args.start else None
            model, clip, vae = load_checkpoint(args.checkpoint)
            result = train_adapter(
                model,
                clip,
                vae,
                dataset_directory,
                args.out,
                config,
                report_progress,
                initial_adapter=initial_adapter,
                warn=pending_warnings.append,
            )
        except LayoutError as error:
            raise SystemExit(str(error)) from None
        except InterruptProcessingException:
            raise SystemExit(
                f"Stopped training {args.out}. Every completed step is saved. Run the same command to resume."
            ) from None
    if is_distributed:
        torch.distributed.destroy_process_group()
    if not result.new_step_count:
        raise SystemExit(result.summary)
    print(result.summary)


if __name__ == "__main__":
    main()
