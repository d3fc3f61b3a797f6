"""The scheduling loop over one batch. Every call, strategy and backend goes through it.

Each round admits waiting jobs, does one chunk of prefill, and takes one decoding step.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from time import monotonic

from runtime.core.budget import OutOfBudget
from runtime.core.errors import InputError
from runtime.core.optimizations import Optimizations
from runtime.core.step import Backend, Batch
from runtime.scheduler.admission import MAX_SEQUENCES, Waiting, WaitingQueue
from runtime.scheduler.decode import decode
from runtime.scheduler.failures import as_public_error, is_out_of_memory
from runtime.scheduler.prefill import prefill, token_budget
from runtime.scheduler.task import Task
from runtime.speculative.speculator import Speculator


class Loop:
    def __init__(self, backend: Backend, optimizations: Optimizations, batches: int) -> None:
        """`batches` is how many loops, this one included, share the model's cores and memory."""
        self.queue = WaitingQueue()
        self.running: list[Task] = []  # in the order of admission
        self.is_blocked = False  # by other batches, which hold the memory that it needs
        self._backend = backend
        self._batch: Batch | None = None
        self._speculator = Speculator(backend, optimizations)
        self._share = 1 / batches
        self._core: ExitStack | None = None  # held from its first round until it rests
        self._max_sequences = MAX_SEQUENCES // min(batches, 2)
        self._max_tasks = MAX_SEQUENCES  # halved if the device runs out of memory, and regrows
        self._turn = 0
        self._may_speculate = True
        self._full_at: object = None  # admission is not tried again until these counts change

    def run_round(self) -> None:
        self.is_blocked = False
        if self._core is None:
            self._core = ExitStack()
            self._core.enter_context(self._backend.own_core())
        if self.queue:
            self._admit()
        # After a failure, each task that was in the step runs alone until the culprit is found.
        groups = [[task] for task in self.running if task.is_suspect]
        groups.append([task for task in self.running if not task.is_suspect])
        for tasks in filter(None, groups):
            try:
                self._step(tasks)
            except OutOfBudget:
                self._make_room()
                break
            except BaseException as error:  # no caller may be left waiting
                self._recover(tasks, error)
                break
        self._retire_finished()
        self._turn += 1

    def rest(self) -> None:
        """There is nothing to run."""
        self._leave_core()
        self._max_tasks = MAX_SEQUENCES
        if self._batch is not None:
            self._batch.trim()

    def close(self, error: BaseException) -> None:
        for job in [task.job for task in self.running] + self.queue.drain():
            job.fail(error)
        self._leave_core()
        self._close_batch()
        del self._backend  # an error's traceback may keep this loop alive

    def _leave_core(self) -> None:
        core, self._core = self._core, None
        if core is not None:
            core.close()

    def _admit(self) -> None:
        if self.running and self._full_at == self._counts():
            return
        self._full_at = self._counts()
        room = self._max_sequences - sum(task.request.options.width for task in self.running)
        if len(self.queue) >= room and room < len(self.running) // 16:
            return  # a prefill of a few inputs at once costs much less than one of each
        entries = self.queue.take(room, self._max_tasks - len(self.running))
        tasks = [task for entry in entries if (task := self._begin(entry))]
        if not tasks:
            return
        first = tasks[0].request
        first.first_in_line_since = (
            None if self.running else first.first_in_line_since or monotonic()
        )
        try:
            self._batch = self._batch or self._backend.open(self._share)
            count = self._batch.admit([task.request for task in tasks])
        except BaseException as error:
            self.running += tasks
            self._recover(tasks, error)
            return
        self.running += tasks[:count]
        self.queue.put_back(tasks[count:])
        self.is_blocked = not self.running
        if count:
            self.queue.note_admitted(tasks[count - 1])
            self._full_at = None

    def _counts(self) -> tuple[int, int]:
        return len(self.queue), len(self.running)

    def _begin(self, entry: Waiting) -> Task | None:
        """None if the job ends at once."""
        job = entry.job
        if entry.task is not None:
            return entry.task
        try:
            strategy = job.begin(job.request)
            if strategy.asks():
                replays = not self._backend.invariance.is_free
                return Task(job, job.request, strategy, entry.place, [] if replays else None)
            job.finish(strategy.result())
        except BaseException as error:
            job.fail(as_public_error(error))
        return None

    def _step(self, tasks: Sequence[Task]) -> None:
        assert self._batch is not None
        tokens = token_budget(self.running)
        if not all(task.is_prefilled for task in tasks):
            tasks = prefill(self._batch, tasks, tokens, self._turn)
        if tasks:
            max_scored = min(self._batch.max_scored, tokens)
            decode(
                self._batch, tasks, self._speculator, max_scored, self._turn, self._may_speculate
            )

    def _retire_finished(self) -> None:
        for task in [task for task in self.running if task.job.future.done()]:
            if not self._release(task):
                return
            self._speculator.forget(task.request)
            task.request.forget_tree()
            self._may_speculate = True
            self._max_tasks += 1

    def _release(self, task: Task) -> bool:
        """False if that failed, and the whole batch went with it."""
        assert self._batch is not None
        try:
            self._batch.release(task.request)
        except BaseException as error:
            self._recover([task], error)
            return False
        self.running.remove(task)
        return True

    def _make_room(self) -> None:
        """A KV cache cannot grow. Do without proposals first, and then without the newest task."""
        if self._may_speculate and self._speculator.has_proposers:
            self._may_speculate = False
            return
        task = self.running[-1]
        if len(self.running) == 1 and task.request.was_preempted and not task.has_advanced:
            task.job.fail(
                InputError(
                    "This request's output has outgrown the model's cache_bytes. Lower "
                    "max_new_tokens or num_beams, or raise cache_bytes."
                )
            )
        else:
            self._preempt(task)

    def _preempt(self, task: Task) -> None:
        if self._release(task):
            task.request.was_preempted = True
            self._requeue([task])
            self._full_at = self._counts()  # or it would return before the others took a step

    def _recover(self, tasks: Sequence[Task], error: BaseException) -> None:
        """The KV caches may be half written, so every task starts again from its tokens."""
        if is_out_of_memory(error) and len(self.running) > 1:
            self._max_tasks = len(self.running) // 2
            self._backend.expire(0)
        elif len(tasks) == 1:
            tasks[0].job.fail(as_public_error(error))
            self._max_tasks = MAX_SEQUENCES  # the batch's size was not to blame
        else:
            for task in tasks:
                task.is_suspect = True
        self._close_batch()
        running, self.running = self.running, []
        self._requeue(running)

    def _requeue(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            task.lose_cache()
            self._speculator.forget(task.request)
        self.queue.put_back(tasks)

    def _close_batch(self) -> None:
        batch, self._batch = self._batch, None
        if batch is not None:
            batch.close()
