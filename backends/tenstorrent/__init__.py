"""The backend for Tenstorrent's chips, on TT-Lang's simulator."""
