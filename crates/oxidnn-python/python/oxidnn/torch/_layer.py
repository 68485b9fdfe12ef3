"""What all modules share."""

import torch


class Layer(torch.nn.Module):
    """A PyTorch module that runs on oxidnn. It adds no state, so an existing module can become one in place."""
