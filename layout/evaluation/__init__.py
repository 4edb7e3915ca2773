"""Comparison of a layout with a detector's results."""
