"""Rasterization of shapes into masks."""
