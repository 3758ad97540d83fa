"""The names and formats of the files that the embedded chain and the deployment tools store."""
