"""Dynamic weighting: moves that cross barriers, and pay for it with an importance weight."""
