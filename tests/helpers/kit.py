"""Tiny real models and data. They are put on the GPU where there is one."""

import itertools
import math
import subprocess
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from precision_plugin import Guard
from precision_plugin.base import nested

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROOT = Path(__file__).parents[2]

LOUD = 3e5
"""A gain that takes a Linear's output past the fp16 limit."""


class Net(nn.Module):
    """Takes a batch and returns its loss. The norm hides the gain of `hot` from that loss."""

    def __init__(self, gain=1.0, dropout=0.0, batch_norm=False, middle=None):
        super().__init__()
        self.embed = nn.Linear(4, 16)
        self.stats = nn.BatchNorm1d(16) if batch_norm else nn.Identity()
        self.drop = nn.Dropout(dropout)
        self.hot = nn.Linear(16, 16)
        self.middle = middle or nn.Identity()
        self.norm = nn.LayerNorm(16)
        self.head = nn.Linear(16, 2)
        with torch.no_grad():
            self.hot.weight *= gain
            self.hot.weight.clamp_(-6e4, 6e4)  # so that the model can be loaded in fp16

    def predict(self, x):
        hidden = self.hot(self.drop(self.stats(self.embed(x))))
        return self.head(self.norm(self.middle(hidden)))

    def forward(self, batch):
        return F.mse_loss(self.predict(batch["x"]), batch["y"])


class Predictor(Net):
    """Leaves the loss to its caller."""

    forward = Net.predict


def build(cls=Net, *args, **kwargs):
    """Return the same weights every time."""
    torch.manual_seed(0)
    return cls(*args, **kwargs).to(DEVICE)


def batches(count, bad=()):
    """Return the same batches every time. Those listed in `bad` have a NaN in "x"."""
    made = []
    for index in range(count):
        x = torch.randn(16, 4, generator=torch.Generator().manual_seed(index))
        y = x[:, :2] - x[:, 2:]
        if index in bad:
            x[0, 0] = math.nan
        made.append(to_device({"x": x, "y": y}))
    return made


def to_device(value):
    return nested.map_tensors(lambda tensor: tensor.to(DEVICE), value)


def adam(model, **options):
    return torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-2, **options)


def sgd(model, lr=0.05):
    """Unlike Adam, it shows a gradient of the wrong size."""
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr)


def train_stock(
    model, optimizer, data, dtype=torch.float32, init_scale=256, accumulate=1, clip=0, cache=True
):
    """The reference: fp32, or torch's own autocast and GradScaler."""
    scaler = torch.amp.GradScaler(DEVICE, init_scale, enabled=dtype == torch.float16)
    for index, batch in enumerate(data, start=1):
        with torch.autocast(DEVICE, dtype, enabled=dtype != torch.float32, cache_enabled=cache):
            loss = model(batch)
        scaler.scale(loss / accumulate).backward()
        if index % accumulate == 0:
            if clip:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return model


def assert_same(model, reference, tolerance=0.0):
    """Compare weights and buffers. With no tolerance they must match bit for bit."""
    torch.testing.assert_close(
        model.state_dict(),
        reference.state_dict(),
        atol=tolerance,
        rtol=tolerance,
        check_device=False,
    )


def actions(guard):
    return [incident.action for incident in guard.incidents]


def only(guard, action):
    (incident,) = [each for each in guard.incidents if each.action == action]
    return incident


def line_of(incident, file):
    """Return the source line in `file` that an incident points to."""
    name, number = incident.location.split(":")
    assert name == Path(file).name
    return Path(file).read_text().splitlines()[int(number) - 1]


def output_dtypes(model):
    """Return a live map from each module's name to the dtype of its latest output."""
    seen = {}
    for name, module in model.named_modules():
        module.register_forward_hook(lambda _, __, out, n=name: seen.update({n: out.dtype}))
    return seen


def attachments(model):
    """List the hooks and replaced methods on a model, but for the ways in that must stay."""
    slots = ("forward", "_compiled_call_impl", "_forward_hooks", "_forward_pre_hooks")
    slots += ("_backward_hooks", "_load_state_dict_pre_hooks")
    found = [(n, slot, vars(m).get(slot)) for n, m in model.named_modules() for slot in slots]
    return [(name, slot) for name, slot, x in found if x and not _takes_calls_unasked(x)]


def _takes_calls_unasked(slot):
    handler = getattr(slot, "handler", slot)
    owner = getattr(getattr(handler, "_on_call", None), "__self__", handler)
    return type(owner).__module__.endswith((".entry", ".model_calls"))


class Compiler:
    """Compiles with no graph break allowed. `runs` counts the calls of each graph that it made."""

    def __init__(self, way="wrapped"):
        torch.compiler.reset()
        self.way, self.runs = way, []

    def __call__(self, model):
        options = {"backend": self.backend, "fullgraph": True}
        if self.way == "wrapped":
            return torch.compile(model, **options)
        if self.way == "in place":
            model.compile(**options)
        else:
            model.hot = torch.compile(model.hot, **options)
        return model

    def __deepcopy__(self, memo):
        return self  # Fabric compiles the model again, with a copy of the options

    def undo(self, model):
        model.hot = getattr(model.hot, "_orig_mod", model.hot)
        return model

    def backend(self, graph, inputs):
        compiled, index = torch._dynamo.lookup_backend("aot_eager")(graph, inputs), len(self.runs)
        self.runs.append(0)

        def run(*args):
            self.runs[index] += 1
            return compiled(*args)

        return run


def run_python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False, **options)


def one_step(model, batch=None, loss_fn=None, **settings):
    guard = Guard(model, sgd(model), **{"dtype": "fp16", "init_scale": 16, **settings})
    return guard, guard.step(loss_fn or model, batches(1)[0] if batch is None else batch)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Checkpointed(nn.Module):
    def __init__(self, inner, reentrant):
        super().__init__()
        self.inner, self.reentrant = inner, reentrant

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=self.reentrant)


def rms_norm(x):
    return x * (x * x).mean(-1, keepdim=True).rsqrt().detach()


def silent(**options):
    """`hot` is loud enough that its square overflows, and `middle` then hands on zeros."""
    return build(gain=3000, middle=Apply(rms_norm), **options)


def half_only(x):
    if x.dtype == torch.float32:
        raise RuntimeError("FlashAttention only supports fp16 and bf16 data type")
    return x


def by_closure(guard, loss_fn, batch):
    return guard.step(loss_fn, batch)


def by_own_loop(guard, loss_fn, batch):
    with guard.autocast():
        loss = loss_fn(batch)
    guard.backward(loss)
    return guard.step()


def blowing_up(optimizer, after, factor=1e3):
    """Have one update multiply every weight by `factor`."""
    steps = itertools.count(1)

    def multiply(*_):
        if next(steps) == after:
            for group in optimizer.param_groups:
                for weight in group["params"]:
                    weight.data.mul_(factor)

    optimizer.register_step_post_hook(multiply)
    return optimizer


class Sam(torch.optim.SGD):
    """Sharpness-aware minimisation: it evaluates the closure again, a little way uphill."""

    @classmethod
    def of(cls, model):
        return cls(model.parameters(), 0.05)

    @torch.no_grad()
    def step(self, closure):
        closure = torch.enable_grad()(closure)
        loss, weights = closure(), self.param_groups[0]["params"]
        uphill = [0.05 * weight.grad for weight in weights]
        torch._foreach_add_(weights, uphill)
        closure()
        torch._foreach_sub_(weights, uphill)
        super().step()
        return loss
