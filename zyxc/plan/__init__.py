"""From a program to something that runs: candidates, costs, extraction and memory."""

from zyxc.plan.options import Options
from zyxc.plan.planner import Plan, plan_for, run_once

__all__ = ["Options", "Plan", "plan_for", "run_once"]
