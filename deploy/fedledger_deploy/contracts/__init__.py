"""Generating, compiling and deploying the contracts."""
