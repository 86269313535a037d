"""Buying nodes and giving them back. An ordered node is in the fleet, for holds alone to use."""
