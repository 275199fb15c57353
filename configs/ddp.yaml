# An overlay: give it after any other config. Set --trainer.devices and --trainer.num_nodes to suit.
trainer:
  strategy: ddp
  devices: 2
