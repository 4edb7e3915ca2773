"""Grounding of region phrases in a prompt."""
