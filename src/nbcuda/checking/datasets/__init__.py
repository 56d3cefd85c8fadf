"""Which rows of a dataset a fault's values came from."""
