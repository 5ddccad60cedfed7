"""The parts of refitting the cost model. None needs a GPU or PyTorch."""
