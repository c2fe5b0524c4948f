"""Evaluation: features, kNN, classifiers, the verdict and contact sheets."""
