"""`zyxc train`: the command, its data, its networks and its live view."""
