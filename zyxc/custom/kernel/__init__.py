"""`zyxc.Kernel`: the public builder for the loop IR, and its lowering to CPUs and GPUs."""
