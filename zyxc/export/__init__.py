"""A CPU plan as C source, a header and a weights file, which need neither Python nor zyxc."""
