"""Warm-up: starts, step size and metric."""
