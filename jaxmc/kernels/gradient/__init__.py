"""Kernels that follow the gradient."""
