"""The tuning database: every schedule that was tried on a device, and what came of it."""

from zyxc.autotune_db.records import Device, Kernel, Trial, Verdict
from zyxc.autotune_db.store import Store

__all__ = ["Device", "Kernel", "Store", "Trial", "Verdict"]
