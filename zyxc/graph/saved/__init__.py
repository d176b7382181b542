"""Serialized programs: their JSON encoding, and the verifier for those that are loaded."""
