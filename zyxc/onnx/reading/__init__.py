"""From a file to a checked graph, or to one message with all that is unsupported."""
