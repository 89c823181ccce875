# @package _global_
strategy: auto  # single for one device and ddp for more; or choose single, dp, ddp or fsdp
