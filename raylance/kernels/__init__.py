"""Computations on numpy and Arrow arrays. Nothing here imports Lance or Ray."""
