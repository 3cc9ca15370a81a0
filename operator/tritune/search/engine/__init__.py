"""What the search knows of an LLM engine: a model of continuous batching, and what its failures rule out."""
