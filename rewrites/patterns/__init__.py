"""The built-in kernel patterns. Each module's `register` is found and called."""
