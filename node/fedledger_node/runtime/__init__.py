"""Background threads, the ledger watcher and memory settings."""
