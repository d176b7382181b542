"""A plan, for people: as text and as one self-contained page."""
