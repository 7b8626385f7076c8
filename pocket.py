"""The pocket model: a Llama of about a million parameters, from random weights, with a tokenizer for the run's data.

It needs no download and learns a built-in task in minutes. It is written to a folder like any Hugging Face model,
so nothing else in the project knows that it is special.
"""

import re
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, PreTrainedTokenizerFast

from model import Decoder, save_model

VOCABULARY = 1024
CONTROL_TOKENS = ["<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def train_tokenizer(texts: list[str]) -> PreTrainedTokenizerFast:
    """Byte-level BPE, so any text can be written. Digits stay single, and each of the task's tags is one token."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=CONTROL_TOKENS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.add_tokens(sorted({tag for text in texts for tag in re.findall(r"</?[a-z_]+>", text)}))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=CONTROL_TOKENS[1], chat_template=CHAT_TEMPLATE)


def write_pocket_model(folder: Path, texts: list[str], seed: int) -> None:
    tokenizer = train_tokenizer(texts)
    config = LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=len(tokenizer),
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=4,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    model, generator = Decoder(config), torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        if weight.dim() == 2:
            torch.nn.init.normal_(weight, std=0.04, generator=generator)
    save_model(dict(model.named_parameters()), config, folder)
    tokenizer.save_pretrained(folder)
