"""Toy diffusion models trained on synthetic shapes, with their datasets, detectors and training code."""
