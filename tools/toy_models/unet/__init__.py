"""The toy UNet: non-overlapping shapes on a uniform background."""
