# Text-conditioned flow matching, on pixels or latents.
model:
  class_path: datamodules.reference.FlowMatching
data: data/image_text.yaml
trainer:
  default_root_dir: runs/flow
  devices: 1
  max_steps: 1000
  gradient_clip_val: 1.0
  log_every_n_steps: 5
  val_check_interval: 100 # batches, counted across epochs
  check_val_every_n_epoch: null
  enable_model_summary: false
