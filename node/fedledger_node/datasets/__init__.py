"""Named data sets, and their preparation for a task."""
