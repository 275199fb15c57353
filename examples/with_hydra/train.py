"""Builds the data, the model and the Trainer from a Hydra config.

python examples/with_hydra/train.py photos=my/photos data.batch_size=8
"""

import hydra
from omegaconf import DictConfig


@hydra.main(config_path=".", config_name="config", version_base=None)
def main(config: DictConfig) -> None:
    data, model, trainer = (
        hydra.utils.instantiate(config[n]) for n in ("data", "model", "trainer")
    )
    trainer.fit(model, datamodule=data, ckpt_path=config.ckpt_path)


if __name__ == "__main__":
    main()
