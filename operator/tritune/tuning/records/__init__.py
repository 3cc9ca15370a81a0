"""What a run writes: its trials and its status."""
