"""Quantised weights that stay packed, and the `quantized` group, which loads them.

- `weight`: the tensor that stands for a packed weight in a model.
- `bnb`: read the weights that bitsandbytes holds.
- `on_load`: quantise stacked experts as they load.
- `checkpoints`, `schemes`: load a checkpoint that is quantised already.
- `loaded`: what both loaders do for a model afterwards.
- `patches`: where transformers and PEFT are patched.
"""

HOW_TO_LOAD = 'moepatch.apply(enable="quantized") before from_pretrained'
FOR_CHECKPOINTS = f"To train on an FP8 or MXFP4 checkpoint, call {HOW_TO_LOAD}"
