# Two sources by weight. Each batch comes from one of them, and each is validated by itself.
class_path: datamodules.MixedDataModule
init_args:
  weights: [0.8, 0.2]
  batch_size: 16
  val_fraction: 0.1
  null_text_ratio: 0.1
  sources:
    - class_path: datamodules.ImageTextDataModule
      init_args:
        train: t2i-demo/train.jsonl
        buckets: [[32, 32], [24, 40], [40, 24]]
        tokenizer: byt5
    - class_path: datamodules.ImageTextDataModule
      init_args:
        train: t2i-demo/coco
        buckets: 32
        tokenizer: byt5
