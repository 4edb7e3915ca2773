"""Queue the example workflow on a ComfyUI server, and save its image without guidance and with each method."""

import argparse
import io
import json
import tempfile
import urllib.parse
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from docs.queue_layouts import queue_prompt, send_request, wait_for_outputs

from .comfyui.server import prepare_base_directory, run_server
from .comfyui.workflows import Workflow, find_nodes, load_template, retarget_to_toy_model, set_inputs
from .paths import OUTPUT, TOY_FLUX, get_toy_lora_path

SHAPE_BOXES = {"red circle": [0.07, 0.1, 0.43, 0.46], "blue triangle": [0.55, 0.52, 0.93, 0.9]}
UNET_PROMPT = "a red circle and a blue triangle on a white background"
FLUX_BACKGROUND_PROMPT = "a grey sky and beige ground"
BOXDIFF_METHODS = ("paper", "fast", "strict")
BOXDIFF_INPUTS = ("method", "step_size", "guide_until", "refine")
CAPTION_HEIGHT = 28
IMAGE_SPACING = 6


def _load_workflow(template_name: str, checkpoint: Path | None = None, prompt: str = UNET_PROMPT) -> Workflow:
    """Return a template that loads `checkpoint`, or else the toy UNet with `SHAPE_BOXES` and `prompt`."""
    template = load_template(template_name)
    if checkpoint:
        return set_inputs(template, ckpt_name=checkpoint.name)
    regions = [{"phrase": phrase, "box": box} for phrase, box in SHAPE_BOXES.items()]
    workflow = set_inputs(retarget_to_toy_model(template), layout=json.dumps({"version": 2, "regions": regions}))
    for node in workflow.values():
        if "text" in node["inputs"]:
            node["inputs"]["text"] = "" if node["_meta"]["title"] == "Negative prompt" else prompt
    return workflow


def _set_toy_loras(workflow: Workflow, model_name: str) -> Workflow:
    lora_nodes = find_nodes(workflow, "LayoutControlRegionLoRA").values()
    for node, phrase, texture in zip(lora_nodes, SHAPE_BOXES, ("stripes", "dots"), strict=True):
        node["inputs"].update(phrase=phrase, lora_name=get_toy_lora_path(model_name, texture).name)
    return workflow


def _replace_boxdiff_sampler(workflow: Workflow) -> Workflow:
    """Replace BoxDiff Sampler with Layout Apply and KSampler, and remove the previews of its additional outputs."""
    (sampler,) = find_nodes(workflow, "BoxDiffSampler").values()
    workflow["apply"] = {"class_type": "LayoutControlApply", "inputs": {"model": sampler["inputs"]["model"]}}
    ksampler_inputs = {name: value for name, value in sampler["inputs"].items() if name not in BOXDIFF_INPUTS}
    sampler.update(class_type="KSampler", inputs=ksampler_inputs | {"model": ["apply", 0]})
    return {node_id: node for node_id, node in workflow.items() if node["class_type"] != "PreviewImage"}


def _build_unet_workflows(checkpoint: Path | None) -> dict[str, Workflow]:
    """Return one workflow per method, keyed by caption."""
    workflows = {
        "no guidance": set_inputs(_load_workflow("boxdiff_rabbit", checkpoint), step_size=0),
        "Layout Apply": _replace_boxdiff_sampler(_load_workflow("boxdiff_rabbit", checkpoint)),
    }
    for method in BOXDIFF_METHODS:
        workflows[f"BoxDiff: {method}"] = set_inputs(_load_workflow("boxdiff_rabbit", checkpoint), method=method)
    if not checkpoint:
        workflows["LayoutDiffuse"] = _load_workflow("layoutdiffuse_apply")
        workflows["Region LoRA"] = _set_toy_loras(_load_workflow("two_loras_sdxl"), "unet")
    return workflows


def _load_flux_workflow(template_name: str, prompt: str = FLUX_BACKGROUND_PROMPT, /, **inputs: float | str) -> Workflow:
    workflow = _load_workflow(template_name, prompt=prompt)
    return set_inputs(workflow, ckpt_name=TOY_FLUX.name, steps=20, scheduler="simple", **inputs)


def _build_flux_workflows() -> dict[str, Workflow]:
    """Return one workflow per method, keyed by caption."""
    full_prompt = f"a {' and a '.join(SHAPE_BOXES)}, {FLUX_BACKGROUND_PROMPT}"
    return {
        "no guidance": _load_flux_workflow("two_characters_sdxl", full_prompt, strength=0),
        "Layout Apply": _load_flux_workflow("two_characters_sdxl"),
        **{f"BoxDiff: {method}": _load_flux_workflow("boxdiff_sdxl", method=method) for method in BOXDIFF_METHODS},
        "Region LoRA": _set_toy_loras(_load_flux_workflow("two_loras_sdxl"), "flux"),
    }


def _generate_preview(server_url: str, workflow: Workflow) -> Image.Image:
    """Run `workflow` and return the image of its Layout Preview node, which has the boxes drawn on it."""
    preview_id = next(iter(find_nodes(workflow, "LayoutControlPreview")))
    outputs = wait_for_outputs(server_url, queue_prompt(server_url, workflow))
    query = urllib.parse.urlencode(outputs[preview_id]["images"][0])
    return Image.open(io.BytesIO(send_request(f"{server_url}/api/view?{query}")))


def _create_image_row(images_by_caption: dict[str, Image.Image], footer: str) -> Image.Image:
    width, height = next(iter(images_by_caption.values())).size
    column_width = width + IMAGE_SPACING
    row = Image.new(
        "RGB", (len(images_by_caption) * column_width + IMAGE_SPACING, height + 2 * CAPTION_HEIGHT), "#24262b"
    )
    draw = ImageDraw.Draw(row)
    font = ImageFont.load_default(16)
    for index, (caption, image) in enumerate(images_by_caption.items()):
        left = IMAGE_SPACING + index * column_width
        row.paste(image, (left, CAPTION_HEIGHT))
        draw.text((left + width / 2, CAPTION_HEIGHT / 2), caption, fill="white", font=font, anchor="mm")
    draw.text((row.width / 2, row.height - CAPTION_HEIGHT / 2), footer, fill="white", font=font, anchor="mm")
    return row


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="run demo", description=__doc__)
    model_group = parser.add_mutually_exclusive_group()
    model_group.add_argument("--flux", action="store_true", help="use the toy Flux; downloads T5-small (240 MB) once")
    model_group.add_argument("--checkpoint", type=Path, help="an SD 1.x or 2.x checkpoint to use, not the toy UNet")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--out", type=Path, default=OUTPUT / "demo.png", help="the output image file")
    args = parser.parse_args()
    if args.checkpoint and not args.checkpoint.is_file():
        parser.error(f"--checkpoint is {args.checkpoint}, which is not a file. Pass the path of a checkpoint file.")
    return args


def main() -> None:
    args = _parse_arguments()
    workflows = _build_flux_workflows() if args.flux else _build_unet_workflows(args.checkpoint)
    images_by_caption = {}
    with tempfile.TemporaryDirectory() as base_directory:
        prepare_base_directory(Path(base_directory), args.checkpoint)
        print("Starting ComfyUI", flush=True)
        with run_server(Path(base_directory)) as (server_url, _):
            for caption, workflow in workflows.items():
                print(f"Sampling: {caption}", flush=True)
                images_by_caption[caption] = _generate_preview(server_url, set_inputs(workflow, seed=args.seed))

    if args.checkpoint:
        model_label = args.checkpoint.name
    else:
        model_label = f"The project's small test model, not {'a real Flux' if args.flux else 'Stable Diffusion'}"
    args.out.parent.mkdir(parents=True, exist_ok=True)
    _create_image_row(images_by_caption, f"{model_label}. One seed for all.").save(args.out)
    print(f"Saved {args.out}")


if __name__ == "__main__":
    main()
