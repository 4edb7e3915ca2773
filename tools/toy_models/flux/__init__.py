"""The toy Flux: shapes that may overlap, in front of a sky and a ground."""
