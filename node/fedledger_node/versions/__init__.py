"""The model registry: stored model files, the catalog, lifecycle votes and replication."""
