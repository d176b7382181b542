"""The plan cache: plans stored as files, and search records in the tuning database."""
