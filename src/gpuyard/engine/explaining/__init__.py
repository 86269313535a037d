"""Why a pod waits, and what we would have done in another scheduler's place."""
