"""The planner: fusion candidates, their costs, extraction, ordering and memory allocation."""

from zyxc.plan.options import Options
from zyxc.plan.plan import Plan
from zyxc.plan.planner import load_plan, plan_for, run_once

__all__ = ["Options", "Plan", "load_plan", "plan_for", "run_once"]
