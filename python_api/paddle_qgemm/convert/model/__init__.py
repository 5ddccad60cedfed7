"""What a source's weights are in their model. `identity.py` decides, and the rest builds on it."""
