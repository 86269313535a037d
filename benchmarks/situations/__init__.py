"""What gpuyard and its real peers each do in situations that shared GPU clusters run into."""
