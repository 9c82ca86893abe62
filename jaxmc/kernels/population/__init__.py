"""Kernels whose state is a population of members."""
