# @package _global_
strategy: auto  # single for one device, ddp for more
