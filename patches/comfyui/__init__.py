"""Everything that depends on ComfyUI's internals, one mechanism per module."""
