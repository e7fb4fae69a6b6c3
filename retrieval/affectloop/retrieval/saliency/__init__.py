"""Prediction of where people fixate in an image: training the saliency heads, scoring them and exporting maps."""
