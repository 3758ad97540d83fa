"""The node's data directory: every file name, database, table and migration."""
