"""Loading rule files. The built-in rules themselves are in rewrites/rules/."""
