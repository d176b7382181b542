"""A kernel's two IRs: the computation (what) and the loops (how), over one index algebra."""
