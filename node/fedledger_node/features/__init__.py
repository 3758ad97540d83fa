"""Feature engineering: the task, its steps, and the fitted pipeline that builds a model's input."""
