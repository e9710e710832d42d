"""What only transformers 4 has: experts as a list of modules, and scores for all experts."""
