"""From a fused piece of the graph to loops: what it computes, how it is scheduled, the loop IR."""

# Stored timings hold for one version of the templates. Raise it when their code changes.
GENERATOR_VERSION = 1
