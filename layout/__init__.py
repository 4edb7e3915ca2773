"""Regions, prompts, file formats and datasets. Nothing here imports ComfyUI or torch."""
