"""Reports on a plan, as text and as a self-contained HTML page."""
