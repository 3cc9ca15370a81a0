"""An LLM's load: perf_analyzer over a gRPC stream, with its export file reduced where it is written."""
