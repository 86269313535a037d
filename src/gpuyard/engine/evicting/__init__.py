"""Who may be made to leave for whom, and the search for the cheapest. Start at `takeovers.py`."""
