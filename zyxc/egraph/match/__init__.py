"""Pattern matching: finding where a reference computation occurs in an e-graph."""
