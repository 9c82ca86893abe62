"""Flat-histogram methods: walkers that learn a bias under which every bin is visited."""
