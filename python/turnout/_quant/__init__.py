"""Quantized tensors, apart from any framework: formats, layouts and saved state."""
