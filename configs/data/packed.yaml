# A store made by `t2i pack`.
class_path: datamodules.PackedDataModule
init_args:
  root: t2i-demo/packed
  batch_size: 16
  null_text_ratio: 0.1
