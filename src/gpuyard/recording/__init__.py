"""A live cluster's history, as input for a replay."""
