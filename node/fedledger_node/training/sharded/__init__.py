"""Training with a bank's rows on Dask workers. Only the module `cluster` imports Dask."""
