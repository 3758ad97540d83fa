"""Nearest neighbours over prototypes, each of which is the centroid of many rows."""
