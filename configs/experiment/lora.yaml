# @package _global_
defaults:
  - override /model: lora
  - override /data: prompt_table
  - override /scheduler: warmup_cosine

data:
  batch_size: 8
optimizer:
  lr: 5e-4
trainer:
  max_epochs: 2
  gradient_clip_val: 1.0
  log_every_n_steps: 10
callbacks:
  answers:
    _target_: lockstep_examples.hugging_face.answers.SampleAnswers
    dirpath: ${output_dir}  # where val_answers.txt and test_answers.txt go
    rows: 4  # the prompts to answer; 0 for none
