"""The stages of tuning a model, one in each file. tuner.py lists them in order."""
