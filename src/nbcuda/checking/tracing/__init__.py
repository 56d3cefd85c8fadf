"""Where a fault's values, sizes and NaNs were made."""
