"""What tritune knows of LLM engines: their keys, their files and their failures."""
