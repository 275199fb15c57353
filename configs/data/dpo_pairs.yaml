# Preference pairs, in any layout. The buckets are tiny to suit the demo: try mar_512 on a GPU.
class_path: datamodules.DPOPairDataModule
init_args:
  train: t2i-demo/pairs.jsonl
  val_fraction: 0.1
  buckets: [[32, 32], [24, 40], [40, 24]]
  batch_size: 16
  hflip: 0.5
  tokenizer: byt5
  max_length: 77
