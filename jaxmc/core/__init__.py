"""What every sampler is made of: kernels, targets, the accept step and random numbers."""
