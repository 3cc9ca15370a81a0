"""The operator: one supervised task for each ProfileJob."""
