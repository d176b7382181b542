"""The data that a search collects for `explain()`. `zyxc.report` formats it."""
