"""The interface to egglog: bindings, s-expression syntax, and the encoding of ops as terms."""
