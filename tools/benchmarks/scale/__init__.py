"""Benchmark of the nodes and routes whose cost grows with their input."""
