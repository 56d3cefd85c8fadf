"""Where a fault is, in the user's own terms: frames, expressions, modules and variables."""
