# Small images in large batches first, and then larger ones. Options set here apply to all stages.
class_path: datamodules.StagedDataModule
init_args:
  steps: [300]
  val_fraction: 0.1
  null_text_ratio: 0.1
  stages:
    - class_path: datamodules.ImageTextDataModule
      init_args:
        train: t2i-demo/train.jsonl
        buckets: 16
        batch_size: 32
        tokenizer: byt5
    - class_path: datamodules.ImageTextDataModule
      init_args:
        train: t2i-demo/train.jsonl
        buckets: [[32, 32], [24, 40], [40, 24]]
        batch_size: 16
        tokenizer: byt5
