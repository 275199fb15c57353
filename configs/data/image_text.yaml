# Images with text, in any layout. The buckets are tiny to suit the demo: try mar_256 on a GPU.
class_path: datamodules.ImageTextDataModule
init_args:
  train: t2i-demo/train.jsonl
  val_fraction: 0.1
  buckets: [[32, 32], [24, 40], [40, 24]]
  batch_size: 16
  hflip: 0.5
  null_text_ratio: 0.1
  tokenizer: byt5
  max_length: 77
