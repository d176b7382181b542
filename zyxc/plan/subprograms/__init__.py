"""Planning a block or a loop's body once: finding repeats, cutting them out, linking them back."""
