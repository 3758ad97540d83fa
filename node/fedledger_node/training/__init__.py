"""Training plans, and the programs that turn a plan and prepared rows into a model."""
