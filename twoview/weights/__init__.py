"""Weights: our saved files and their upgrades, other tools' files, hubs and exports."""
