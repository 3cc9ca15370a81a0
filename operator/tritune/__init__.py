"""Finds the best config.pbtxt for a model on NVIDIA Triton Inference Server."""
