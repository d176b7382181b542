"""The templates for GPUs: groups of threads that share memory and meet at barriers."""
