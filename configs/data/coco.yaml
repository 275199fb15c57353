# COCO's own captions: a random one for each image in each epoch.
class_path: datamodules.ImageTextDataModule
init_args:
  train: t2i-demo/coco/annotations/captions_train.json
  val_fraction: 0.1
  buckets: {base: 32, count: 5, min_ratio: 0.5, max_ratio: 2.0, multiple: 4}
  batch_size: 16
  crop: random
  null_text_ratio: 0.1
  tokenizer: byt5
  max_length: 77
