"""What code and variables can reach, found without running either."""
