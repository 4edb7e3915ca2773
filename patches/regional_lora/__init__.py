"""Region LoRA: a LoRA that is confined to some regions, within a single forward pass."""
