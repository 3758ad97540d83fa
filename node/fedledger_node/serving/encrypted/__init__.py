"""Scoring with CKKS, in which the node can read neither the rows nor their scores."""
