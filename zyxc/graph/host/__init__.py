"""What the host does for a graph: allocating arrays, and running routines and collectives."""
