"""The methods, and the code that connects them to ComfyUI's samplers and models."""
