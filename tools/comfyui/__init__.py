"""Installation of ComfyUI, and running it in process or as a server."""
