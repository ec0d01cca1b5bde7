"""A loop of your own that resumes to the same bytes: a GAN that learns a ring of points.

snaplaunch launch script=train.py training.max_steps=2000 procs_per_node=2
python train.py    # for a debugger
"""

import torch
from torch import nn
from torch.nn.functional import softplus
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import snaplaunch

CRITIC_STEPS, PASSES, BATCH = 2, 2, 64


def network(inputs: int, outputs: int) -> nn.Module:
    hidden = [nn.Linear(inputs, 64), nn.LeakyReLU(0.2), nn.Linear(64, 64), nn.LeakyReLU(0.2)]
    return nn.Sequential(*hidden, nn.Linear(64, outputs))


with snaplaunch.Session() as session:
    ring = nn.functional.normalize(torch.randn(4096, 2))
    real_points = session.batches(ring, BATCH)

    bare_generator = network(8, 2)
    generator, critic = session.parallel(bare_generator), session.parallel(network(2, 1))
    average = AveragedModel(bare_generator, multi_avg_fn=get_ema_multi_avg_fn(0.99))
    generator_adam = torch.optim.Adam(generator.parameters(), 1e-3, betas=(0.5, 0.99))
    critic_adam = torch.optim.Adam(critic.parameters(), 1e-3, betas=(0.5, 0.99))
    session.register(generator=generator, critic=critic, average=average)
    session.register(generator_adam=generator_adam, critic_adam=critic_adam)

    def noise() -> torch.Tensor:
        return torch.randn(BATCH // session.world_size, 8, device=session.device)

    for step in session.steps():
        for _ in range(CRITIC_STEPS):
            critic_adam.zero_grad()
            for number in range(1, PASSES + 1):
                with torch.no_grad():
                    fake = generator(noise())
                with session.accumulating(critic, sync=number == PASSES):
                    on_real, on_fake = critic(torch.cat([next(real_points), fake])).chunk(2)
                    critic_loss = (softplus(-on_real) + softplus(on_fake)).mean()
                    (critic_loss / PASSES).backward()
            critic_adam.step()

        generator_adam.zero_grad()
        with session.accumulating(critic, sync=False):  # these gradients of the critic are not used
            generator_loss = softplus(-critic(generator(noise()))).mean()
        generator_loss.backward()
        generator_adam.step()
        average.update_parameters(bare_generator)

        if step % 10 == 0:
            session.log({"critic/loss": critic_loss, "generator/loss": generator_loss})
    session.save_weights(average.module)
