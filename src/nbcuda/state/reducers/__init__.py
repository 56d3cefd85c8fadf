"""How to copy each type that pickle refuses or copies wrongly."""
