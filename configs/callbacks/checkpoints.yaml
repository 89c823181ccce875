# Every run writes best.ckpt and last.ckpt into output_dir/checkpoints. `monitor` picks the best.
checkpoints:
  every_seconds: 180  # between saves within an epoch
