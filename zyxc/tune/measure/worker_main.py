"""The worker's main program, run by path: `worker_main.py DESCRIPTOR PARENT`.

It calls each function that it is sent, and sends back the result or the exception.
"""

import importlib.util
import os
import resource
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection

_WATCH_SECONDS = 0.25


def main(descriptor: int, parent: int) -> None:
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # The parent may have ignored or blocked the signal that enforces time limits.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    connection = Connection(descriptor)
    _import_like_parent(*connection.recv())
    connection.send((None, None))
    while True:
        function, arguments = connection.recv()
        try:
            reply: tuple[object, Exception | None] = function(*arguments), None
        except Exception as error:
            error.add_note(f"In the tuning worker:\n{traceback.format_exc()}")
            reply = None, error
        connection.send(reply)


def _import_like_parent(package_folder: str, search_path: list[str]) -> None:
    sys.path += [entry for entry in search_path if entry not in sys.path]
    # Another copy of zyxc than the parent's may come first on the path.
    spec = importlib.util.spec_from_file_location("zyxc", f"{package_folder}/__init__.py")
    assert spec and spec.loader
    package = sys.modules["zyxc"] = importlib.util.module_from_spec(spec)
    # NumPy's BLAS threads spin after each product, on the cores that a trial is about to time.
    # The setting is read on import, and must not reach a library that a kernel loads later.
    environment = dict(os.environ)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    spec.loader.exec_module(package)
    os.environ.clear()
    os.environ.update(environment)


def _exit_with(parent: int) -> None:
    """A busy worker would not notice that its connection had closed."""
    while os.getppid() == parent:
        time.sleep(_WATCH_SECONDS)
    os._exit(0)


if __name__ == "__main__":
    try:
        main(*map(int, sys.argv[1:]))
    except (EOFError, ConnectionError):
        os._exit(0)
