"""What a rank runs to compare an observed run with stock's, or to have a listener end a run."""

from unittest import mock

import torch
import torch.distributed as dist

from precision_plugin import protect
from precision_plugin.reporting.incidents import IncidentLog
from tests.helpers import engines, jobs

SCALE = 4096


def stock(wrap, fault, dtype, accumulate, batch):
    """torch's own loop, which on a CPU is also what each framework comes to."""
    model = jobs.new_model()
    wrapped, half = wrap(model), {"fp16": torch.float16, "bf16": torch.bfloat16}[dtype]
    optimizer = jobs.poisoning(jobs.momentum(model), fault, after=jobs.FAULTY // accumulate)
    scaler = torch.amp.GradScaler("cpu", SCALE, enabled=dtype == "fp16")
    for index, each in enumerate(jobs.data_of(dist.get_rank(), fault, **batch), start=1):
        with jobs.no_sync(wrapped, index % accumulate != 0):
            with torch.autocast("cpu", half):
                out = wrapped(each)
            scaler.scale((jobs.loss_of(out, each) if out.ndim else out) / accumulate).backward()
        if index % accumulate == 0:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return jobs.whole_weights(model)


def engine(config, fault, observe):
    made = engines.make_engine(config)
    guard = protect(made, observe=True, **jobs.diagnosed_at_once(fault)) if observe else None
    engines.feed(made, jobs.data_of(dist.get_rank(), fault))
    ending = engines.weights_of(made) | {"skipped": torch.tensor(made.skipped_steps)}
    return ending, [(each.action, each.module) for each in guard.incidents] if guard else None


def stopped_by(listening_rank, action, job, *args):
    """Return the arguments and the notes of what was raised."""
    init = IncidentLog.__init__

    def stop(incident):
        if incident.action == action:
            raise LookupError(incident.step)

    def make_log(log):
        init(log)
        if dist.get_rank() == listening_rank:
            log.listen(stop)

    with mock.patch.object(IncidentLog, "__init__", make_log):
        try:
            job(*args)
        except LookupError as error:
            return error.args, getattr(error, "__notes__", [])
    return None
