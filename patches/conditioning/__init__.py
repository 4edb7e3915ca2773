"""Text encoding with a layout, and the layout data that a conditioning carries."""
