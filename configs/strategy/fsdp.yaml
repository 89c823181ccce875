# @package _global_
strategy: fsdp
fsdp:
  blocks: null  # class names of the layers that are whole only while they run; null takes the repeated ones
