"""A whole linear layer: bfloat16 in and out, with its quantizer if it has one."""
