"""A tokenizer whose ids can be told by eye."""

import tokenizers
import transformers

WORDS = ["[unknown]", "[start]", "café", *(f"w{i}" for i in range(20))]


def word_tokenizer(**settings):
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, WORDS[0]))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    core.post_processor = tokenizers.processors.TemplateProcessing("[start] $A", special_tokens=[("[start]", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="[start]", **settings)
