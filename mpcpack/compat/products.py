"""The operations for which CrypTen multiplies two secrets with one Beaver triple."""

PRODUCTS = ("mul", "matmul", "conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d")
