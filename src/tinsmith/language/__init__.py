"""Training a causal language model: its task for the loop, and its workload for the planner."""
