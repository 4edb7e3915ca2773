"""Backbone for the UNets of SD 1.x, SD 2.x and SDXL."""
