"""From a sustained rate to replicas and costs."""
