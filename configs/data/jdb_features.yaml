# JourneyDB features from CrossFlow, validated on a MSCOCO feature set.
class_path: datamodules.JDBFeatureDataModule
init_args:
  root: t2i-demo/jdb_features
  val_root: t2i-demo/mscoco_features
  resolution: 256
  text_encoder: clip
  latent_scale: 0.18215
  batch_size: 16
  null_text_ratio: 0.1
