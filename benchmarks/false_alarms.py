"""Healthy runs that are meant to look bad. Count the rollbacks and warnings that they get.

python benchmarks/false_alarms.py --seeds 4 --first-seed 100 --modes rollback
"""

import argparse
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import pairwise, product

import torch
import torch.nn.functional as F
from divergence import fast_half_products
from torch import Tensor, nn

from precision_plugin import Guard, RecoveryError

STEPS, BATCH = 260, 16

LossFn = Callable[[tuple[Tensor, ...]], Tensor]
Step = tuple[Guard, LossFn, tuple[Tensor, ...]]


class Job:
    """Makes the parts of one run. The seed also picks the width, the optimizer and its rate."""

    def __init__(self, seed: int, mode: str, dtype: str = "bf16") -> None:
        torch.manual_seed(seed)
        self.seed, self.mode, self.dtype = seed, mode, dtype
        self.width = (16, 32, 64)[seed % 3]
        self.switch = int(torch.randint(40, 160, ()))
        """The step at which the run changes."""
        self.guards: list[Guard] = []

    def mlp(self, inputs: int, outputs: int) -> nn.Sequential:
        sizes = pairwise([inputs, self.width, self.width, outputs])
        return nn.Sequential(*[m for a, b in sizes for m in (nn.Linear(a, b), nn.ReLU())][:-1])

    def guard(self, model: nn.Module, rate: float = 1, adam: bool = False) -> Guard:
        if self.seed % 4 == 3 and not adam:
            self.optimizer = torch.optim.SGD(model.parameters(), 5e-3 * rate, momentum=0.9)
        else:
            rate *= (1e-2, 3e-3)[self.seed % 2]
            self.optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)
        guard = Guard(model, self.optimizer, dtype=self.dtype, divergence=self.mode)
        self.guards.append(guard)
        return guard


def regression(model: nn.Module) -> LossFn:
    return lambda batch: F.mse_loss(model(batch[0]), batch[1])


def inputs() -> Iterator[tuple[int, Tensor]]:
    return enumerate(torch.randn(STEPS, BATCH, 4))


def noisy(x: Tensor) -> Tensor:
    return x + 0.1 * torch.randn_like(x)


def warm_restarts(job: Job) -> Iterator[Step]:
    guard = job.guard(model := job.mlp(4, 2), rate=5)
    schedule = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(job.optimizer, job.switch)
    for _, x in inputs():
        yield guard, regression(model), (x, x[:, :2].sin())
        schedule.step()


def curriculum(job: Job) -> Iterator[Step]:
    guard = job.guard(model := job.mlp(4, 2))
    for step, x in inputs():
        stage = 1 + step // job.switch
        yield guard, regression(model), (x, noisy(stage * (stage * x[:, :2]).sin()))


def growing_targets(job: Job) -> Iterator[Step]:
    guard = job.guard(model := job.mlp(4, 2), adam=True)
    for step, x in inputs():
        yield guard, regression(model), (x, noisy(x[:, :2]) * 1.02**step)


def annealed_weight(job: Job) -> Iterator[Step]:
    model = job.mlp(4, 4)
    model.register_buffer("beta", torch.tensor(0.0))
    guard = job.guard(model)

    def loss_fn(batch: tuple[Tensor, ...]) -> Tensor:
        errors = (model(batch[0]) - batch[1]).square()
        return errors[:, :2].mean() + model.beta * errors[:, 2:].mean()

    for step, x in inputs():
        model.beta.fill_(5 * min(1, max(0, step - job.switch) / (1, 60)[job.seed % 2]))
        yield guard, loss_fn, (x, torch.cat([x[:, :2], 2 * torch.randn(BATCH, 2)], 1))


def unfreezing(job: Job) -> Iterator[Step]:
    model = job.mlp(4, 2)
    model[:-1].requires_grad_(False)
    guard = job.guard(model, rate=3)
    for step, x in inputs():
        if step == job.switch:
            model.requires_grad_(True)
        yield guard, regression(model), (x, x[:, :2])


def gan(job: Job) -> Iterator[Step]:
    maker, critic = job.mlp(4, 2), job.mlp(2, 1)
    guards = job.guard(critic, adam=True), job.guard(maker, adam=True)

    def critic_loss(batch: tuple[Tensor, ...]) -> Tensor:
        real, fake = critic(batch[0]), critic(maker(batch[1]).detach())
        return F.softplus(-real).mean() + F.softplus(fake).mean()

    for _, x in inputs():
        batch = noisy(3 * torch.randn(BATCH, 2).sign()), x
        yield guards[0], critic_loss, batch
        yield guards[1], lambda b: F.softplus(-critic(maker(b[1]))).mean(), batch
        critic.zero_grad()


def policy_gradient(job: Job) -> Iterator[Step]:
    guard = job.guard(policy := job.mlp(4, 3))

    def loss_fn(batch: tuple[Tensor, ...]) -> Tensor:
        return -(policy(batch[0]).log_softmax(-1).gather(1, batch[1]) * batch[2]).mean()

    for _, state in inputs():
        action = policy(state).detach().softmax(-1).multinomial(1)
        yield guard, loss_fn, (state, action, noisy(5.0 * (action == (state[:, :1] > 0))))


def q_learning(job: Job) -> Iterator[Step]:
    values, target = job.mlp(4, 2), job.mlp(4, 2).requires_grad_(False)
    guard = job.guard(values)
    for step, state in inputs():
        if step % 20 == 0:
            target.load_state_dict(values.state_dict())
        future = target(torch.randn_like(state)).amax(1, keepdim=True)
        yield guard, regression(values), (state, 1 + state[:, :2] + 0.95 * future)


def switched_labels(job: Job) -> Iterator[Step]:
    guard = job.guard(model := job.mlp(4, 4))
    for step, x in inputs():
        labels = (x.argmax(1) + step // job.switch) % 4
        yield guard, lambda b: F.cross_entropy(model(b[0]), b[1]), (x, labels)


def there_and_back(job: Job) -> Iterator[Step]:
    guard = job.guard(model := job.mlp(4, 2))
    for step, x in inputs():
        away = 0 <= step - job.switch < 60
        yield guard, regression(model), (x, noisy(-3 * x[:, 2:] if away else x[:, :2]))


def heavy_tails(job: Job) -> Iterator[Step]:
    guard = job.guard(model := job.mlp(4, 2), adam=True)
    for _, x in inputs():
        noise = torch.distributions.StudentT(1.5).sample((BATCH, 2))
        yield guard, regression(model), (x, x[:, :2] + 0.3 * noise)


KINDS = [
    *(warm_restarts, curriculum, growing_targets, annealed_weight, unfreezing, gan),
    *(policy_gradient, q_learning, switched_labels, there_and_back, heavy_tails),
]


def run(
    kind: Callable[[Job], Iterator[Step]], seed: int, mode: str, own: bool, dtype: str = "bf16"
) -> Counter[str]:
    job, counts = Job(seed, mode, dtype), Counter(runs=1)
    try:
        for guard, loss_fn, batch in kind(job):
            if own:
                with guard.autocast():
                    loss = loss_fn(batch)
                guard.backward(loss)
                guard.step()
            else:
                guard.step(loss_fn, batch)
    except RecoveryError:
        counts["stopped"] += 1
    for guard in job.guards:
        counts.update(f"{each.action}s" for each in guard.incidents)
        counts["of overflow"] += sum("on course" in each.message for each in guard.incidents)
        guard.close()
    counts["runs warned"] = int(counts["warnings"] > 0)
    counts["runs rolled back"] = int(counts["rollbacks"] > 0)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--modes", nargs="+", default=["rollback", "eager"])
    parser.add_argument("--dtype", default="bf16")
    args = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("precision_plugin").setLevel(logging.CRITICAL)
    _kernels = fast_half_products()  # they are in force for as long as this is alive
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    columns = [
        "runs",
        "runs warned",
        "of overflow",
        "rollbacks",
        "runs rolled back",
        "skips",
        "stopped",
    ]
    for mode in args.modes:
        print(f'\n| divergence="{mode}" |', " | ".join(columns), "|\n" + "|---" * 8 + "|")
        rows = {
            kind.__name__: sum(
                (
                    run(kind, seed, mode, own, args.dtype)
                    for seed, own in product(seeds, (False, True))
                ),
                Counter(),
            )
            for kind in KINDS
        }
        for name, counts in (rows | {"all": sum(rows.values(), Counter())}).items():
            print(f"| {name} |", " | ".join(str(counts[column]) for column in columns), "|")


if __name__ == "__main__":
    main()
