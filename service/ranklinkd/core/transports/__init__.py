"""Which transport a channel gets. choice.py decides, by asking the drivers in registry.py."""
