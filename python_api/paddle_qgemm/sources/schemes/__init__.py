"""The ways in which other programs store a quantized weight, and a reader for each."""
