"""All that stands in for a GPU: Triton compiles for one, and the CPU runs or counts the result."""
