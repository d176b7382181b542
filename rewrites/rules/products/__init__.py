"""Rules that move work across a product, and the selections of elements that they share."""
