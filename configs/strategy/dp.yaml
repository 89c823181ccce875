# @package _global_
strategy: dp
