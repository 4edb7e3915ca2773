"""Access to the attention of each model family. To add a family, start in registry.py."""
