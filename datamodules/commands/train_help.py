"""The help of `t2i train`, `validate`, `test` and `predict`, with what most runs need first."""

import re
from collections.abc import Iterable

_LISTED = re.compile(r"--(?!trainer\.|help|print_shtab|.*\.help)[\w.]+")
_HELP = """\
usage: {command} [--data DATA] [--model CLASS] [--config FILE] [--SECTION.NAME VALUE] ...

{description}

  {command} --data photos/ --data.buckets mar_512 --data.batch_size 8 --data.tokenizer byt5

data:
  --data DATA                 a folder, manifest, glob or store; or a data config
  --data.buckets SPEC         mar_256 (the default for --data DATA), mar_512, mar_1024, or one size
  --data.batch_size N         on each device (default: 16)
  --data.val DATA             validation data; or hold some out with --data.val_fraction 0.01
  --data.tokenizer NAME       a hub name, a folder, or byt5
  --data.null_text_ratio P    the share of prompts that are dropped
  --data.hflip P              the probability of a flip
  --data.layout NAME          sidecars, kohya, classes or uncaptioned, where a folder is in doubt
  --data.help CLASS           all options of a DataModule, such as datamodules.ImageTextDataModule

model:
  --model CLASS               your LightningModule, as in my_file.MyModel (default: a small one)
  --model.NAME VALUE          one of its arguments
  --encode.pipeline MODEL     adds latents and text_embeds, from a diffusers pipeline
  --vqgan.checkpoint PATH     adds image_tokens

run:
  --config FILE               a whole config or an overlay; bundled are flow, dpo, vq_ar and ddp
  --ckpt_path FILE            a checkpoint, or "last" for the newest in the run's folder
  --trainer.default_root_dir DIR
                              the run's folder, for checkpoints and logs
  --trainer.max_steps N       or -1, with --trainer.max_epochs N
  --trainer.devices N         on each node
  --trainer.precision NAME    such as bf16-mixed
  --print_config              shows the whole config, and stops

The bundled configs read the demo's data, in buckets of about 32 px. --data DATA starts from the
defaults instead, while --data.train PATH keeps those buckets.

other options, which --help-all explains:
"""


def short_help(command: str, description: str, flags: Iterable[str]) -> str:
    others = (flag for flag in flags if f"\n  {flag} " not in _HELP and _LISTED.fullmatch(flag))
    lines = [f"  {flag}\n" for flag in (*others, "--trainer.NAME")]
    return _HELP.format(command=command, description=description) + "".join(lines)
