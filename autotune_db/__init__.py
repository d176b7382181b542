"""The tuning database: every schedule that was tried on a device, and its result."""

from zyxc.autotune_db.records import Device, Kernel, Outcome, Record, Search, Trial, Verdict
from zyxc.autotune_db.store import Store

__all__ = ["Device", "Kernel", "Outcome", "Record", "Search", "Store", "Trial", "Verdict"]
