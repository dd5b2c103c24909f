"""Run agents in environments: step by step on the host, or in batches as one compiled program."""
