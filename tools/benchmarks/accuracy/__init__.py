"""Placement accuracy benchmark."""
