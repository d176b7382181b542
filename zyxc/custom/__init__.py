"""User-defined kernels, patterns and rewrite rules."""
