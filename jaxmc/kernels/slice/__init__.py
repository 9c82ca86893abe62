"""Slice samplers."""
