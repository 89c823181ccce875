# @package _global_
defaults:
  - override /model: null
  - override /data: null
  - override /scheduler: warmup_cosine

model:
  _target_: finetune.LanguageModel
  name: distilbert/distilgpt2
data:
  _target_: finetune.Lines
  path: lines.txt
  name: ${model.name}
  max_length: 64
  batch_size: 8
optimizer:
  lr: 5e-5
trainer:
  max_epochs: 1
