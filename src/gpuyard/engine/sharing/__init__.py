"""What each queue holds and is owed, and whose turn it is. Start at `order.py`."""
