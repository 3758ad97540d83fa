"""Evidence: one archive from which an auditor can verify a consortium's history offline."""
