"""Recording ops on a tape, and freezing the recording for replay."""
