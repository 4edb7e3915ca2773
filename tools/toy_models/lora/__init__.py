"""Texture LoRAs for the toy models, which test Region LoRA."""
