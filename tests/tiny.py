"""Tiny random models for the engine's tests, built by transformers, which is then the judge of ours."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_model(folder, family="llama", shard="1GB", **settings):
    """Save a model in which no bias is 0 and no norm is 1, and return it."""
    sizes = {"vocab_size": 40, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": None, "eos_token_id": None}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes | heads | settings))
    for name, weight in model.named_parameters():
        torch.nn.init.normal_(weight, mean=float("norm" in name), std=0.2)
    model.save_pretrained(folder, max_shard_size=shard)
    return model.eval()


def write_tokenizer(folder, pieces=None, merges=(), template=CHATML, **settings):
    """Byte-level BPE over `pieces` (default: all bytes) and `merges`, then <|im_start|> and <|im_end|>."""
    pieces = [*(pieces or sorted(pre_tokenizers.ByteLevel.alphabet())), *map("".join, merges)]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, list(merges)))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    settings = {"eos_token": "<|im_end|>"} | settings
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **settings)
    tokenizer.save_pretrained(folder)
    return tokenizer
