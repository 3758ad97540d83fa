"""Differentially private training, with few features, coarse bins and a fixed number of sums."""
