"""A Dora application that does nothing, with its code saved at launch."""

from dora import hydra_main


@hydra_main(config_path="conf", config_name="config", version_base="1.1")
def main(config: object) -> None:
    print("composed")
