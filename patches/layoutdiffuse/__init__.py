"""LayoutDiffuse (Cheng et al., 2023): a trained adapter that adds layout attention to a frozen UNet."""
