"""Commands that work on a node's directory from outside the node: backup, erasure and doctor."""
