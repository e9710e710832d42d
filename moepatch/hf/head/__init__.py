"""The `loss` group: run a model's own `forward` and loss function, on logits that are computed only if read."""
