"""Communication between the ranks of an MPI job. The only importer of mpi4py."""
