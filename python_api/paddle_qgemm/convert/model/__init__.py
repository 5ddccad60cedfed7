"""What a source's weights are in their model: their orientation, experts and cuts for ranks."""
