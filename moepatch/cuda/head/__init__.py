"""The vocabulary head: log-probs, entropy and cross-entropy, from the logits of a few thousand tokens at a time.

T is the number of tokens, H the hidden size and V the size of the vocabulary.
"""

from moepatch.cuda.head.autograd import cross_entropy, token_log_probs

__all__ = ["cross_entropy", "token_log_probs"]
