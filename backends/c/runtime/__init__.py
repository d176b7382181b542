"""Running compiled code: the thread pool, its table of steps, and a plan's memory."""
