"""`zyxc doctor`: the command, its findings, and how it probes devices."""
