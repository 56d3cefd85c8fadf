"""Reducing a fault's surroundings to the plain facts that `diagnosis` judges."""
