"""One scenario over several values of one of its fields."""
