"""Pickling variables, and carrying them and their memory across a socket."""
