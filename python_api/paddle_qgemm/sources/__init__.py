"""Reading other programs' checkpoints: their containers and their quantization schemes."""
