"""This process among the others of its job. The only importer of mpi4py."""
