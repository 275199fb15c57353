# Diffusion-DPO on preference pairs. Start from a flow run with --model.pretrained CHECKPOINT.
model:
  class_path: datamodules.reference.DiffusionDPO
data: data/dpo_pairs.yaml
trainer:
  default_root_dir: runs/dpo
  devices: 1
  max_steps: 300
  gradient_clip_val: 1.0
  log_every_n_steps: 5
  val_check_interval: 100 # batches, counted across epochs
  check_val_every_n_epoch: null
  enable_model_summary: false
