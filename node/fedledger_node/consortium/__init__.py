"""The bank as a member of a consortium: its session, keys, membership and agreements."""
