"""What a model server costs, for replay and the sandbox. The engine never sees any of it."""
