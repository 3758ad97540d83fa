"""The model file format, model ensembles, and import from and export to other formats."""
