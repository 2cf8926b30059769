"""Who runs next: the owner with the fewest running tasks, and among equals the one that has waited longest."""

from collections import Counter, deque
from collections.abc import Hashable, Iterator
from itertools import chain

from logparity_engine.tasks import Runner, Task


class Waiting:
    def __init__(self) -> None:
        self._queues: dict[Hashable, deque[Task]] = {}

    def __bool__(self) -> bool:
        return bool(self._queues)

    def __iter__(self) -> Iterator[Task]:
        return chain.from_iterable(self._queues.values())

    def add(self, task: Task) -> None:
        self._queues.setdefault(task.owner, deque()).append(task)

    def put_back(self, task: Task) -> None:
        """A task that had to give up its room goes before everyone."""
        queue = self._queues.pop(task.owner, deque())
        queue.appendleft(task)
        self._queues = {task.owner: queue, **self._queues}

    def admit(self, runner: Runner) -> None:
        """Nobody overtakes a task that does not fit yet, or a large one could wait for ever."""
        running = Counter(task.owner for task in runner.running)
        while self._queues:
            owner = min(self._queues, key=running.__getitem__)
            task = self._queues[owner][0]
            if not task.over:
                if not runner.admit(task):
                    return
                running[owner] += 1
            queue = self._queues.pop(owner)
            queue.popleft()
            if queue:
                self._queues[owner] = queue
