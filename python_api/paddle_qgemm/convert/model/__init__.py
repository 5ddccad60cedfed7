"""A model's blocks, their cuts for each rank, and what its config claims of it."""
