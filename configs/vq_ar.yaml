# An autoregressive transformer over VQGAN tokens, which are made on the fly.
model:
  class_path: datamodules.reference.TokenTransformer
data: data/image_text.yaml
vqgan:
  checkpoint: t2i-demo/vqgan/last.ckpt
trainer:
  default_root_dir: runs/vq_ar
  devices: 1
  max_steps: 600
  gradient_clip_val: 1.0
  log_every_n_steps: 5
  val_check_interval: 100 # batches, counted across epochs
  check_val_every_n_epoch: null
  enable_model_summary: false
