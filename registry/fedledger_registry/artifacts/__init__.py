"""Model and task files, encrypted to their recipients and stored by digest."""
