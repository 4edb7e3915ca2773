"""Real architectures with seeded random weights."""
