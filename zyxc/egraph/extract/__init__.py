"""E-class extraction: the e-nodes that the planner gets, and their order."""
