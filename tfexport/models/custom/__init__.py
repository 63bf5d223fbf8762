"""Any PyTorch module that returns boxes and scores."""
