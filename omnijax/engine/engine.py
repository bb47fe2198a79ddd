"""Jobs in, reads out: one pack a step, of whatever is waiting."""

import hashlib
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from functools import partial

import jax
import numpy as np
from cachetools import LRUCache
from jaxtyping import Float

from omnijax.engine.buckets import Buckets
from omnijax.engine.cache import PrefixCache
from omnijax.engine.device import Device
from omnijax.engine.jobs import Job, Task
from omnijax.engine.layout import PictureCells
from omnijax.engine.planner import Plan, Planner
from omnijax.engine.pool import Pool
from omnijax.engine.rows import Reads, Row
from omnijax.errors import InferenceError
from omnijax.model.decoder import Decoder
from omnijax.model.layers import Numerics
from omnijax.model.pack import Pack
from omnijax.model.vision import VisionTower
from pallas_kernels.tables import PAGE_SIZE

MEMO_SHARE = 8
"""One part in so many of the cache is for pictures' tokens and remembered rows."""
MEMO_ENTRY_BYTES = 512
LEAST_JOB_TOKENS = 8
UNPINNED_SLOTS = 2
"""A long row goes from one slot to another, pack by pack."""
UNPINNED_PAGES = 32
PINS_FILL_STORE = "the states that are held fill the store: release one, or raise cache_mb"


class Engine:
    """Only `job` may be called from several threads."""

    def __init__(
        self,
        decoders: Mapping[str | None, Decoder],
        towers: Mapping[str | None, VisionTower],
        numerics: Numerics,
        buckets: Buckets,
        *,
        reuse: bool = True,
        cache_bytes: int = 0,
    ) -> None:
        self.config = next(iter(decoders.values())).config
        self.buckets = buckets
        self.counts: Counter[str] = Counter()
        memo_bytes = cache_bytes // MEMO_SHARE if reuse else 0
        prefix_bytes = cache_bytes - memo_bytes if reuse else 0
        self._new_pool = partial(
            Pool,
            self.config,
            numerics.dtype,
            cache_bytes=prefix_bytes,
            row_pages=buckets.listed_pages,
            devices=numerics.devices,
        )
        self._memo: LRUCache = LRUCache(memo_bytes, getsizeof=_memo_size)
        self._reuse = reuse
        self.share = reuse
        """Switch it off to measure packing alone: rows still run side by side, but each one whole."""
        self._jobs: dict[Job, None] = {}
        self._start_afresh()
        self.device = Device(decoders, towers, numerics, pages=self._cache.pool.pages, slots=self._cache.pool.slots)

    def _start_afresh(self) -> None:
        self._cache = PrefixCache(self._new_pool(), exact=self.buckets.exact)
        self._planner = Planner(self.config, self.buckets, self._cache, reuse=self._reuse)
        self._memo_keys: dict[Task, Hashable] = {}

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    @property
    def waiting_tokens(self) -> int:
        """An estimate. A job that adds nothing still counts, since it takes memory."""
        return sum(max(job.added_tokens - job.computed_tokens, LEAST_JOB_TOKENS) for job in self._jobs)

    @property
    def cache_bytes(self) -> int:
        return self._cache.pool.used_bytes + int(self._memo.currsize)

    def job(self, rows: Sequence[Row], tenant: str = "") -> Job:
        return Job(rows, tenant=tenant, width=self.config.width, cut_step=self.buckets.cut_step)

    def add(self, job: Job) -> None:
        self._jobs[job] = None
        forest = self._cache.forest
        for task in list(job.waiting):
            if self._recall(task):
                del job.waiting[task]
            elif self.share:
                forest.insert((job.tenant, task.row.adapter), task, task.row.keep_at)
                job.cached_tokens = max(job.cached_tokens, forest.path(task)[0].start)
            else:
                forest.insert(task, task)
        self.counts.update(cache_hits=job.cached_tokens > 0, cached_tokens=job.cached_tokens)
        if self._cache.pins and any(self._pages_needed(task) > self._cache.unpinned_pages() for task in job.waiting):
            job.error = InferenceError(PINS_FILL_STORE)
            self._retire(list(job.waiting))

    def pin(self, owner: object, job: Job) -> None:
        """Keep the one row of `job`, just added and hinted at its end, until `owner` is unpinned or gone."""
        if job.error:
            raise job.error
        cache, (task,) = self._cache, job.waiting
        node = cache.forest.leaf(task)
        if not cache.is_pinned(node):
            slots_left = cache.pool.slots - len({node, *cache.pins.values()})
            pages_left = cache.unpinned_pages() - self._pages_needed(task)
            if (cache.pool.slots and slots_left < UNPINNED_SLOTS) or pages_left < UNPINNED_PAGES:
                raise InferenceError(PINS_FILL_STORE)
        cache.pins[owner] = node
        if node.prefix:
            self._retire([task])

    def has_pinned(self, owner: object) -> bool:
        """A pin is lost with the store: when a pass fails, or is interrupted."""
        return owner in self._cache.pins and self._cache.pins[owner].prefix is not None

    def unpin(self, owner: object) -> None:
        self._cache.pins.pop(owner, None)
        self.trim()

    def _pages_needed(self, task: Task) -> int:
        """At most, beside those that are pinned."""
        row = list(self._cache.forest.leaf(task).upwards())
        pinned = (node.end for node in row if self._cache.is_pinned(node) and node.end <= task.missing[0])
        return (row[0].end - next(pinned, 0)) // PAGE_SIZE + 2

    def drop(self, job: Job) -> None:
        if job in self._jobs:
            self._retire(list(job.waiting))
            del self._jobs[job]

    def step(self) -> list[Job]:
        """Run one pack, and return the jobs that ended. Add their next rounds, if any, and then call `trim`."""
        if self._jobs and all(job.waiting for job in self._jobs):
            try:
                self._run(self._planner.plan(list(self._jobs)))
            except BaseException:  # Ctrl-C in a notebook, say: the books may be half written
                self._start_afresh()
                for job in self._jobs:
                    job.waiting.clear()
                    job.error = InferenceError("the engine was interrupted")
                raise
        ended = [job for job in self._jobs if not job.waiting]
        for job in ended:
            del self._jobs[job]
        return ended

    def trim(self) -> None:
        """Bring the cache back within its size."""
        self._cache.trim()

    def forget(self) -> None:
        """Empty the cache."""
        self._cache.clear()
        self._memo.clear()

    def _run(self, plan: Plan) -> None:
        layout = plan.layout
        try:
            pack = self._with_features(layout.pack, layout.pictures)
            self._deliver(plan, self.device.run(plan.adapter, pack))
        except (InferenceError, jax.errors.JaxRuntimeError, MemoryError) as error:
            self._fail(plan, error)
            return
        tokens = sum(map(len, layout.chosen))
        self.counts.update(packs=1, computed_tokens=tokens, padding_tokens=len(layout.pack.tokens) - tokens)
        readers: dict[Task, None] = {}
        for node, payer in layout.chosen.items():
            payer.job.computed_tokens += len(node)
            for task in node.wanted_by:
                task.missing = [at for at in task.missing if not node.start <= at < node.end]
            readers.update(node.wanted_by)
            node.wanted_by = {}
        self._cache.publish(plan.reservation)
        self._cache.drop_spent([step for source in plan.reservation.sources for step in source.upwards()])
        done = [task for task in readers if not task.missing]
        for task in done:
            if task in self._memo_keys:
                self._remember(self._memo_keys[task], task.reads)
        self._retire(done)

    def _deliver(self, plan: Plan, hidden: Float[np.ndarray, "reads width"]) -> None:
        """Hand each waiting row its part of the pack's reads."""
        layout = plan.layout
        picks = []
        for node in layout.chosen:
            for task in node.wanted_by:
                read = (node.start <= task.read_at) & (task.read_at < node.end)
                np.asarray(task.reads.hidden)[read] = hidden[layout.read_lines(node, task.read_at[read])]
                if len(picked := np.flatnonzero((node.start <= task.pick_at) & (task.pick_at < node.end))):
                    picks.append((task, picked, layout.read_lines(node, task.pick_at[picked])))
        if not picks:
            return
        pairs = np.concatenate([np.stack([lines, task.pick_token[picked]], axis=1) for task, picked, lines in picks])
        distinct, order = np.unique(pairs, axis=0, return_inverse=True)
        logits = self.device.pick(plan.adapter, hidden[distinct[:, 0]], distinct[:, 1])[order.ravel()]
        normalisers = np.zeros(len(hidden), np.float32)
        if normalised := sorted({line for task, _, lines in picks if task.row.normalise for line in lines}):
            normalisers[normalised] = self.device.normalisers(plan.adapter, hidden[normalised])
        parts = np.split(logits, np.cumsum([len(picked) for _, picked, _ in picks])[:-1])
        for (task, picked, lines), part in zip(picks, parts, strict=True):
            np.asarray(task.reads.picks)[picked] = part - normalisers[lines] if task.row.normalise else part

    def _fail(self, plan: Plan, error: Exception) -> None:
        """Nothing of the pack is kept. If several jobs were in it, each runs again by itself."""
        self._cache.cancel(plan.reservation)
        if self.device.lost_store:
            self._cache.pins.clear()
            self._cache.clear()
        for job in plan.jobs:
            job.alone = True
        if len(plan.jobs) == 1:
            (job,) = plan.jobs
            exhausted = isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)
            reason = "the device ran out of memory; send less, or lower --cache-mb" if exhausted else str(error)
            job.error = InferenceError(reason)
            self._retire(list(job.waiting))

    def _retire(self, tasks: Sequence[Task]) -> None:
        stored = {}
        for task in tasks:
            del task.job.waiting[task]
            self._memo_keys.pop(task, None)
            stored.update(dict.fromkeys(self._cache.forest.remove(task)))
        self._cache.drop_spent(stored)

    def _with_features(self, pack: Pack, pictures: Sequence[PictureCells]) -> Pack:
        if not pictures:
            return pack
        features = np.zeros(pack.features.shape, np.float32)
        for part in pictures:
            job, adapter, digest = part.task.job, part.task.row.adapter, part.picture.digest
            if digest not in job.features:
                key = job.tenant, adapter, digest
                if (cells := self._memo.get(key)) is None:
                    cells = self.device.encoders[adapter](part.picture)
                    self.counts.update(pictures=1)
                    self._remember(key, cells)
                job.features[digest] = cells
            cells = job.features[digest][part.cells]
            features[part.place : part.place + len(cells)] = cells
        return pack._replace(features=features)

    def _recall(self, task: Task) -> bool:
        row = task.row
        if not (row.remember and self._memo.maxsize):
            return False
        asked = repr((row.reads, row.picks, row.normalise, len(task.keys))).encode()
        key = task.job.tenant, row.adapter, hashlib.blake2b(asked + task.keys.tobytes()).digest()
        if (reads := self._memo.get(key)) is None:
            self._memo_keys[task] = key
            return False
        task.reads = reads
        return True

    def _remember(self, key: Hashable, value: Reads | np.ndarray) -> None:
        finite = all(np.isfinite(part).all() for part in jax.tree.leaves(value))
        if finite and _memo_size(value) <= self._memo.maxsize:
            self._memo[key] = value


def _memo_size(value: Reads | np.ndarray) -> int:
    return MEMO_ENTRY_BYTES + sum(part.nbytes for part in jax.tree.leaves(value))
