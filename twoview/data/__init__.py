"""Data: folders, label tables, held-out files, images, audio, the cache and the loaders."""
