"""Other schedulers' and autoscalers' configuration, as our resources."""
