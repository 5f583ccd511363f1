"""Between PyTorch and the kernels: the head, argument checks, autograd and back ends."""
