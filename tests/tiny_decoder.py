"""Causal language models of a few weights, so that the tests of LoRA download nothing. A token is a byte."""

import torch

TEMPLATE = (
    "{% for message in messages %}{{ '<turn>' + message.role[0] + '\\n' + message.content + '<end>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<turn>a\\n' }}{% endif %}"
)


def save(folder, kind="llama", seed=0):
    """The Llama's chat template does not end a turn in the eos_token. The GPT-2 has no template and no pad_token."""
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    tokens = ["<|endoftext|>", "<turn>", "<end>", *sorted(ByteLevel.alphabet())]
    tokenizer = transformers.GPT2Tokenizer({token: at for at, token in enumerate(tokens)}, [])
    # Large weights, so that different prompts get different answers.
    shared = {"vocab_size": len(tokens), "bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.3}
    if kind == "llama":
        tokenizer.add_special_tokens({"extra_special_tokens": ["<turn>", "<end>"], "pad_token": "<end>"})
        tokenizer.chat_template = TEMPLATE
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = transformers.LlamaConfig(**sizes, num_key_value_heads=1, tie_word_embeddings=True, **shared)
    else:
        config = transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, n_positions=96, **shared)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
