"""Files, databases and documents on disk, and their migrations."""
