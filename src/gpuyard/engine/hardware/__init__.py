"""Acting on what the GPUs are: reshaping them, setting faulty ones aside, taking idle ones back."""
