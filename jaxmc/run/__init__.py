"""The one runner: warm-up, recording, checks and the result."""
