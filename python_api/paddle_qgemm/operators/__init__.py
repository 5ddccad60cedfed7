"""The operators on Paddle tensors, with their native library, argument checks and packing."""
