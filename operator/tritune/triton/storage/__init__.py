"""A model repository in object storage, copied to a folder. Triton would download a model at every load."""
