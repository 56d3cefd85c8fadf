"""What the notebook's process holds besides variables: modules, their patches, and settings."""
