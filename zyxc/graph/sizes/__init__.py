"""Sizes that vary: their algebra, and programs that have them."""
