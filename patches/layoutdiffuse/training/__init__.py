"""Training of a LayoutDiffuse adapter."""
