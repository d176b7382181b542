"""Races zyxc against other frameworks: `python -m bench --help`."""
