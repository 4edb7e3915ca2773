"""Train the toy Flux and write its checkpoint. Run it again to resume, or with more --minutes to train further."""

import argparse
from pathlib import Path

import torch

from ...comfyui.in_process import get_device_flags, load_comfyui
from ...paths import CACHE, TOY_FLUX, TOY_UNET
from ..checkpoints import DIFFUSION_MODEL_PREFIX, FLUX_VAE_PREFIX, UNET_VAE_PREFIX, load_component, save_checkpoint


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="run train-small-flux", description=__doc__)
    parser.add_argument("--minutes", type=float, default=100, help="the total training time, including earlier runs")
    parser.add_argument("--captions", type=int, default=12_000, help="each takes about 100 kB, including its images")
    parser.add_argument("--batch", type=int, default=12, help="the batch size")
    parser.add_argument("--start", type=Path, help="a checkpoint to train further, on full-resolution images only")
    parser.add_argument("--compile", action="store_true", help="twice as fast; requires a C++ compiler")
    parser.add_argument("--work", type=Path, default=CACHE / "training", help="the directory for training state")
    parser.add_argument("--sheet", type=Path, help="an image file for a grid of samples, written after training")
    parser.add_argument("--out", type=Path, default=TOY_FLUX, help="the output checkpoint")
    return parser.parse_args()


def main() -> None:
    args = _parse_arguments()
    for directory in (args.work, args.out.parent, (args.sheet or args.out).parent):
        directory.mkdir(parents=True, exist_ok=True)
    load_comfyui("--use-pytorch-cross-attention", *get_device_flags())
    from ..custom_node.autoencoder import ToyAutoencoder
    from .dataset import create_datasets
    from .flow_matching import FlowMatchingTrainer
    from .model import build_trainable_flux
    from .sample_grid import create_sample_grid
    from .text_encoder import CaptionEncoder

    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = build_trainable_flux(device)
    autoencoder = ToyAutoencoder()
    autoencoder.load_state_dict(load_component(TOY_UNET, UNET_VAE_PREFIX))
    caption_encoder = CaptionEncoder(device)
    if args.start:
        model.diffusion_model.load_state_dict(load_component(args.start, DIFFUSION_MODEL_PREFIX))
    trainer = FlowMatchingTrainer(model, args.work / "flux.pt", compile_blocks=args.compile)
    print(f"Rendering images for {args.captions} captions", flush=True)
    trainer.run_training(
        create_datasets(args.captions, caption_encoder),
        total_seconds=60 * args.minutes,
        batch_size=args.batch,
        pretrain=not args.start,
    )

    ema_weights = trainer.ema_model.state_dict()
    save_checkpoint(args.out, {DIFFUSION_MODEL_PREFIX: ema_weights, FLUX_VAE_PREFIX: autoencoder.state_dict()})
    print(f"Wrote {args.out} after {trainer.completed_steps} steps")
    if args.sheet:
        model.diffusion_model.load_state_dict(ema_weights)
        create_sample_grid(model, autoencoder, caption_encoder).save(args.sheet)


if __name__ == "__main__":
    main()
