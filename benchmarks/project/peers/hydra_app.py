"""A bare Hydra application that composes the same configs."""

import hydra


@hydra.main(config_path="../configs", config_name="config", version_base="1.3")
def main(config: object) -> None:
    print("composed")


if __name__ == "__main__":
    main()
