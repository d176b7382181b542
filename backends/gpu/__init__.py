"""What the GPU backends share. Each adds a dialect and a `Driver`."""
