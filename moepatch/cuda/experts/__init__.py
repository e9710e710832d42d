"""The experts op: sort the slots by expert, run grouped products over the sorted rows, and combine per token."""

from moepatch.cuda.experts.autograd import experts, listed_experts

__all__ = ["experts", "listed_experts"]
