"""Kernels that move along a ladder of temperatures."""
