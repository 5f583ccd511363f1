"""What every layer shares: limits, the wording of messages, and the atomic write."""
