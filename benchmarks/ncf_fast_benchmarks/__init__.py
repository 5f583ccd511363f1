"""The `ncf-bench` suites."""
