_target_: lockstep_examples.models.lora.LoRA
name: HuggingFaceTB/SmolLM2-135M-Instruct  # a causal language model on the Hugging Face hub, or a folder
rank: 8  # of each adapter
alpha: 16  # an adapter's output is scaled by alpha / rank
dropout: 0.0  # on the adapters' inputs
targets: all-linear  # the layers that get adapters, or a list such as [q_proj,v_proj]
base_dtype: float32  # or bfloat16, which halves the frozen weights; the adapters stay in float32
gradient_checkpointing: false  # true computes each layer again in the backward pass, to save memory
max_new_tokens: 64  # the longest answer that is generated
