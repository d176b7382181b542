"""From a program to something that runs: candidates, costs, extraction and memory."""

from zyxc.plan.options import Options
from zyxc.plan.plan import Plan
from zyxc.plan.planner import plan_for, run_once

__all__ = ["Options", "Plan", "plan_for", "run_once"]
