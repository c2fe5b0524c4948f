"""A run: resolving its settings, its folder, saving and stopping, the monitor, and comparing several."""
