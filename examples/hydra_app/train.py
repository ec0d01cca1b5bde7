"""An ordinary Hydra application. Its own overrides go in script_args.

snaplaunch launch script=train.py 'script_args=lr=0.2 hydra.run.dir=output'
"""

import logging

import hydra
from omegaconf import DictConfig


@hydra.main(config_path="conf", config_name="config", version_base="1.3")
def main(config: DictConfig) -> None:
    position = 0.0
    for _ in range(config.steps):
        position -= config.lr * 2 * (position - config.target)
    logging.info("lr %s reached %.3f", config.lr, position)


if __name__ == "__main__":
    main()
