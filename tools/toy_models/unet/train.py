"""Train the toy UNet's text encoder, autoencoder and UNet in turn, and write its checkpoint. Run it again to resume."""

import argparse
from collections.abc import Callable
from pathlib import Path

from safetensors.torch import load_file, save_file

from ...comfyui.in_process import load_comfyui
from ...paths import CACHE, TOY_UNET
from ..checkpoints import (
    DIFFUSION_MODEL_PREFIX,
    TEXT_ENCODER_PREFIX,
    UNET_VAE_PREFIX,
    StateDict,
    load_component,
    save_checkpoint,
)


def _load_or_train(cache_path: Path, train_component: Callable[[], StateDict]) -> StateDict:
    if not cache_path.exists():
        save_file(train_component(), cache_path)
    return load_file(cache_path)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="run train-small-model", description=__doc__)
    parser.add_argument("--steps", type=int, default=8000, help="the UNet's training steps")
    parser.add_argument("--start", type=Path, help="a checkpoint whose UNet is trained further")
    parser.add_argument("--bfloat16", action="store_true", help="faster on a CPU that supports it, very slow on others")
    parser.add_argument("--work", type=Path, default=CACHE / "training", help="the directory for training state")
    parser.add_argument("--out", type=Path, default=TOY_UNET, help="the output checkpoint")
    return parser.parse_args()


def main() -> None:
    args = _parse_arguments()
    args.work.mkdir(parents=True, exist_ok=True)
    load_comfyui("--cpu", "--use-pytorch-cross-attention")
    from .train_autoencoder import train_autoencoder
    from .train_text_encoder import build_text_encoder, train_text_encoder
    from .train_unet import train_unet

    def load_initial_weights(prefix: str) -> StateDict:
        return load_component(args.start, prefix) if args.start else {}

    text_encoder_weights = load_initial_weights(TEXT_ENCODER_PREFIX) or _load_or_train(
        args.work / "text.safetensors", train_text_encoder
    )
    text_encoder = build_text_encoder()
    text_encoder.load_state_dict(text_encoder_weights)
    autoencoder_weights = load_initial_weights(UNET_VAE_PREFIX) or _load_or_train(
        args.work / "codec.safetensors", train_autoencoder
    )
    unet_weights = train_unet(
        text_encoder,
        step_count=args.steps,
        state_path=args.work / "unet.pt",
        initial_weights=load_initial_weights(DIFFUSION_MODEL_PREFIX),
        use_bfloat16=args.bfloat16,
    )
    state_dicts = {
        TEXT_ENCODER_PREFIX: text_encoder_weights,
        UNET_VAE_PREFIX: autoencoder_weights,
        DIFFUSION_MODEL_PREFIX: unet_weights,
    }
    save_checkpoint(args.out, state_dicts)


if __name__ == "__main__":
    main()
