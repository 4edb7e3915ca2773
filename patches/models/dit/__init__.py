"""Backbone for diffusion transformers."""
