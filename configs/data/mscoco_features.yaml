# MSCOCO features from U-ViT or CrossFlow. Both train with latent_scale 0.23010.
class_path: datamodules.MSCOCOFeatureDataModule
init_args:
  root: t2i-demo/mscoco_features
  latent_scale: 0.18215
  batch_size: 16
  null_text_ratio: 0.1
