"""`@jit`, and the guards that tell it when to trace again."""
