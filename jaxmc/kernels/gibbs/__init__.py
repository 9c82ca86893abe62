"""Kernels made of other kernels, and the parts that update one block or entry."""
