"""jaxmc beside NumPyro and BlackJAX. Run `python -m benchmarks --help`."""
