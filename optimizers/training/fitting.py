"""The training loop. The same recipe and cases give the same batches, also after a restart."""

import logging
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from random import Random

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from spin_dspy.optimizers.training.network import NEVER, Network
from spin_dspy.optimizers.training.sets import Case
from spin_dspy.optimizers.training.variations import Variations
from spin_dspy.scorers.encoder import CannotRead, Window, as_arrays, lay_out, reach

logger = logging.getLogger(__name__)

BATCH = 16
POOL = 40  # batches that are drawn together and sorted by length, so that little is padding
CHECKPOINT_EVERY = 200  # batches
NEEDED_WEIGHT = 2.0  # losing a needed step is worse than running a needless one
ACTS_WEIGHT = 2.0  # and missing an action is worse than seeing one too many

Example = tuple[Case, list[Window]]


@dataclass(frozen=True)
class Recipe:
    batches: int
    learning_rate: float
    shares: Mapping[str, float]  # of the plans drawn, by source
    seed: int = 0


def fit(
    network: Network, tokenizer: Tokenizer, cases: Sequence[Case], recipe: Recipe, checkpoint: Path
) -> Network:
    """Train, going on from `checkpoint` if this very run wrote it. Returns the averaged weights."""
    new = [p for name, p in network.named_parameters() if "_head" in name or "marks" in name]
    old = [p for p in network.parameters() if all(p is not other for other in new)]
    rate = recipe.learning_rate
    optimizer = torch.optim.AdamW(
        [{"params": old, "lr": rate}, {"params": new, "lr": 5 * rate}],
        weight_decay=0.05,
        fused=True,
    )
    warmup = max(1, recipe.batches // 20)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: min((done + 1) / warmup, 1 - 0.9 * done / recipe.batches)
    )
    average = AveragedModel(network, multi_avg_fn=get_ema_multi_avg_fn(_decay(recipe)))
    parts = {"network": network, "optimizer": optimizer, "schedule": schedule, "average": average}
    run = _identity(network, cases, recipe)
    if checkpoint.exists() and (saved := torch.load(checkpoint))["run"] == run:
        for name, part in parts.items():
            part.load_state_dict(saved[name])  # type: ignore[attr-defined]
        logger.info("going on from batch %d of %s", schedule.last_epoch, checkpoint)

    first, started, losses = schedule.last_epoch, time.monotonic(), []
    fast_bfloat16 = torch.cpu._is_avx512_bf16_supported()
    for done, batch in enumerate(_batches(tokenizer, cases, recipe, first), first + 1):
        with torch.autocast("cpu", torch.bfloat16, enabled=fast_bfloat16):
            loss = batch_loss(network, batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if done % 4 == 0 or done == recipe.batches:
            average.update_parameters(network)
        losses.append(loss.item())
        if done % 50 == 0 or done == recipe.batches:
            left = (time.monotonic() - started) / (done - first) * (recipe.batches - done) / 60
            progress = "batch %d of %d: loss %.3f, %.0f min left"
            logger.info(progress, done, recipe.batches, np.mean(losses[-50:]), left)
        if done % CHECKPOINT_EVERY == 0 or done == recipe.batches:
            state = {name: part.state_dict() for name, part in parts.items()}  # type: ignore[attr-defined]
            torch.save({"run": run, **state}, checkpoint.with_suffix(".part"))
            checkpoint.with_suffix(".part").replace(checkpoint)
    network.load_state_dict(average.module.state_dict())
    return network.eval()


def _decay(recipe: Recipe) -> float:
    """The average, updated every fourth batch, remembers about the last sixth of the run."""
    return max(0.0, 1 - 4 * 6 / recipe.batches)


def _identity(network: Network, cases: Sequence[Case], recipe: Recipe) -> str:
    labels = [(case.query, case.steps, sorted(case.needed)) for case in cases]
    start = network.state_dict()["logit_head.weight"].tolist()
    return sha256(ascii((recipe, labels, start)).encode()).hexdigest()


def _batches(
    tokenizer: Tokenizer, cases: Sequence[Case], recipe: Recipe, first: int
) -> Iterator[list[Example]]:
    random = Random()
    vary = Variations(cases, random)
    sizes = Counter(case.source for case in cases)
    weights = [recipe.shares[case.source] / sizes[case.source] for case in cases]
    for start in range(first - first % POOL, recipe.batches, POOL):
        random.seed(f"{recipe.seed} {start}")
        pool: list[Example] = []
        while len(pool) < POOL * BATCH:
            for case in map(vary, random.choices(cases, weights, k=POOL * BATCH - len(pool))):
                try:
                    windows = lay_out(tokenizer, case.query, case.steps, case.context)
                except CannotRead:
                    continue
                pool.append((case, windows))
        pool.sort(key=lambda example: len(example[1][0].tokens))
        batches = [pool[at : at + BATCH] for at in range(0, len(pool), BATCH)]
        random.shuffle(batches)
        yield from batches[max(0, first - start) : recipe.batches - start]


def batch_loss(network: Network, batch: Sequence[Example]) -> Tensor:
    """A step is needed if it, or a step that needs it, is a goal or is needed by one."""
    arrays = as_arrays([window for _, windows in batch for window in windows])
    inputs = {name: torch.from_numpy(array) for name, array in arrays.items()}
    logits, _, acts, foreign, unaccounted = network(**inputs)
    total, row = torch.zeros(()), 0
    for case, windows in batch:
        rows = slice(row, row + len(windows))
        row += len(windows)
        own = _by_step(logits[rows], windows)
        reached = torch.from_numpy(reach(case.steps))
        needed = torch.where(reached, own.logsumexp(1), NEVER).logsumexp(1)
        scored = 1 - _mask(case, case.unscored)
        total = total + _loss(needed, _mask(case, case.needed), scored, NEEDED_WEIGHT)
        if case.goals is not None:
            total = total + 0.5 * _loss(own[:, 0], _mask(case, case.goals), scored, 1.0)
        if case.acts is not None:
            acting = _by_step(acts[rows], windows)
            total = total + 0.7 * _loss(acting, _mask(case, case.acts), torch.ones(1), ACTS_WEIGHT)
        for logit, label in ((foreign, case.foreign), (unaccounted, case.unaccounted)):
            target = torch.tensor(float(label))
            total = total + binary_cross_entropy_with_logits(logit[rows].max(), target)
    return total / len(batch)


def _by_step(values: Tensor, windows: Sequence[Window]) -> Tensor:
    """A row for each step of a plan, from the padded rows of its windows."""
    return torch.cat(
        [row[: len(window.spans)] for row, window in zip(values, windows, strict=True)]
    )


def _mask(case: Case, numbers: frozenset[int]) -> Tensor:
    return torch.tensor([float(step.number in numbers) for step in case.steps])


def _loss(logits: Tensor, labels: Tensor, scored: Tensor, positive_weight: float) -> Tensor:
    weights = scored * (1 + (positive_weight - 1) * labels)
    total = binary_cross_entropy_with_logits(logits, labels, weights, reduction="sum")
    return total / max(1, len(labels) / 6)  # a very long plan does not outweigh its batch
