"""Markov kernels, a folder for each family."""
