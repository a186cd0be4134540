"""Checks and times Octavo beside its peers."""
