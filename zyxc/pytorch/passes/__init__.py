"""Passes over AOTAutograd's graph, before any of it is traced with zyxc's ops."""
