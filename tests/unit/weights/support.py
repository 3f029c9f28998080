"""A model of plain layers, and a worker that holds it, for real updates without an engine."""

import contextlib
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import torch
from torch import nn

from omni_rollout.weights.address import SyncLink, machine_id
from omni_rollout.weights.loader import WeightLoader
from omni_rollout.weights.report import combine_reports
from omni_rollout.weights.sending import BUCKET_BYTES, send_update
from omni_rollout.weights.shards import LoraTarget, ReadBack
from omni_rollout.weights.sources import open_source
from omni_rollout.weights.transports import Transfer
from omni_rollout.weights.worker import ColocatedWorker


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.to_q, self.proj = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return x + self.proj(self.to_q(x).tanh())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.proj = nn.Embedding(3, 4), nn.Linear(4, 4)
        self.blocks = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.proj(x)


class PlainLoader(WeightLoader):
    def __init__(self, model, reads_back=True):
        self.reads_back_whole = reads_back
        self.model, self._checkpoint = model, {name: x.clone() for name, x in model.state_dict().items()}
        super().__init__({name: x.to("meta") for name, x in self._checkpoint.items()}, next(model.parameters()).dtype)
        self.load_stored(set(self.layout))

    def stored(self, names):
        return [{name: self._checkpoint[name] for name in names}]

    def write(self, tensors):
        self.model.load_state_dict(tensors, strict=False)

    def read_back(self, name, sent):
        return ReadBack(self.model.state_dict()[name], sent) if self.reads_back_whole else None

    def locate(self, layer):
        return LoraTarget(self.model.get_submodule(layer))

    def parameters(self):
        return self.model.parameters()


class Worker(ColocatedWorker):
    device, local_rank = torch.device("cpu"), 0

    def __init__(self, policy):
        self.loader = policy
        self.link = SyncLink(uuid.uuid4().hex[:8], 0, timeout=20, machine=machine_id())

    def weight_loader(self):
        return self.loader

    def receive(self, offer):
        transfer = Transfer(link=replace(self.link, update_id=offer.update_id), offer=offer, sender_was_seen=True)
        return combine_reports([self.receive_transfer(transfer.model_dump(mode="json"))], 0)


def send(workers, weights, peft_config=None, component=None, transport="auto", bucket_bytes=BUCKET_BYTES):
    """Each worker's ended call."""
    with (
        open_source(weights, peft_config, component, workers[0].loader.describe) as source,
        ThreadPoolExecutor(len(workers)) as threads,
    ):
        links = [worker.link for worker in workers]
        return send_update(
            source, links, lambda i, offer: threads.submit(workers[i].receive, offer), transport, bucket_bytes
        )


HARMS = ("zeros", "a flipped bit", "dropped", "repeated")


@contextlib.contextmanager
def harming(transport, harm, index, times):
    """The bucket with this index is sent wrongly, so many times."""
    fill, first, filled, harmed = transport.fill, [], [], []

    def harmful_fill(buffer, bucket, source):
        first.append(bucket)
        if bucket == first[0]:
            filled.clear()
        is_harmed = len(filled) == index and len(harmed) < times
        harmed.extend([bucket] * is_harmed)
        if not (is_harmed and harm == "dropped"):
            fill(buffer, bucket, source)
        if is_harmed and harm == "a flipped bit":
            buffer[0] ^= 1
        elif is_harmed and harm == "repeated" and filled:
            buffer[: len(filled[-1])] = filled[-1]
        elif is_harmed and (harm != "dropped" or not filled):
            buffer[: bucket.size] = 0
        filled.append(buffer[: bucket.size].clone())

    with mock.patch.object(transport, "fill", harmful_fill):
        yield


def push(policy, *arguments, **options):
    return send([Worker(policy)], *arguments, **options)[0].result()
