"""The leakage audit of the tree families: what a member and the hub can infer about rows."""
