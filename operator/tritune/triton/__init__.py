"""All that is known of Triton and perf_analyzer."""
