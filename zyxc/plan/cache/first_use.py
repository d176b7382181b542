"""The remembered result of a GPU's first use: the templates that its plans must do without."""

import functools
import hashlib

from zyxc.backends.cache import Cache
from zyxc.backends.devices import ON_HOST, backend_for
from zyxc.backends.gpu import platforms
from zyxc.kernel.gpu.generator import ESSENTIAL
from zyxc.plan.cache.store import source_digest
from zyxc.serialization import dumps, loads
from zyxc.settings import Settings
from zyxc.stopwatch import stage
from zyxc.tune.measure.first_use import failures
from zyxc.tune.verify.oracle import check_digest

_REASON_LENGTH = 300


@functools.lru_cache(maxsize=8)
def left_out(device: str, settings: Settings) -> dict[str, str]:
    """A warning for each, by its name in `disable`."""
    if device in ON_HOST or not (backend := backend_for(device, settings)):
        return {}
    version = backend.fingerprint, backend.additions, source_digest(), check_digest()
    key = f"{hashlib.sha256(repr(version).encode()).hexdigest()[:32]}.checked"
    cache = Cache(settings.cache, "plans", settings.cache_limit)
    if (contents := cache.read(key)) is None:
        with stage("check the device"):
            cache.write(key, contents := dumps(failures(backend, settings)).encode())
    failed = loads(contents.decode(), dict[str, str])
    if not failed.keys().isdisjoint(ESSENTIAL):
        platforms.disqualify(device)
    return {
        name: f"Fallback: {name} is left out on {device}, where a test of it "
        f"{reason[:_REASON_LENGTH]}. Update the driver, and report this if it persists."
        for name, reason in failed.items()
    }
