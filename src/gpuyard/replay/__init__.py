"""History in virtual time, through the engine and through baselines."""
