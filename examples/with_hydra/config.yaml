photos: t2i-demo/sidecars
ckpt_path: null
data:
  _target_: datamodules.MixedDataModule
  weights: [3, 1]
  batch_size: 4
  sources:
    - _target_: datamodules.ImageTextDataModule
      train: ["${photos}"]
      buckets: [[32, 32], [32, 48], [48, 32]]
      tokenizer: byt5
    - _target_: datamodules.ImageTextDataModule
      train: ["${photos}"]
      buckets: 64
      tokenizer: byt5
model:
  _target_: datamodules.reference.FlowMatching
trainer:
  _target_: lightning.Trainer
  max_steps: 20
