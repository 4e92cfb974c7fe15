"""`turnout check`: each operation on the GPU against the CPU backend. Nothing here is public API."""
