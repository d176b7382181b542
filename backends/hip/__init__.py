"""The backend for AMD's GPUs, through hipRTC and the HIP runtime."""
