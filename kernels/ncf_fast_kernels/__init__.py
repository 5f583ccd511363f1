"""Kernels for NCF: tensors in, tensors out. Private to ncf_fast; start at `contract`."""
