"""Transformations of graphs: differentiation."""
