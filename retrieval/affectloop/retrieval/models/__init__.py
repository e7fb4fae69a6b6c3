"""The neural networks that encode images and texts, which run on ONNX Runtime."""
