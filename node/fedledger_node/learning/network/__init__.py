"""A dense neural network, which is trained with JAX and scored with NumPy."""
