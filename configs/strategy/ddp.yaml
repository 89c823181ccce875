# @package _global_
strategy: ddp
