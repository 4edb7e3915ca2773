"""Sampling speed benchmark."""
