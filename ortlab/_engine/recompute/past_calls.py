"""What the solvers need from calls that have run: the runs of their regions, or a tape of their forward pass."""

from collections.abc import Hashable, Iterable, Iterator, Sequence

from ortlab._engine.call_log import CallLog, EagerOp, PythonOpCall
from ortlab._engine.op_log import OpLog, Saved
from ortlab._engine.partition.ops import Op, Value
from ortlab._engine.partition.regions import Site
from ortlab._engine.run.program import GraphCall
from ortlab._engine.run.region import RegionRun
from ortlab._engine.tape import NEVER, Buffer, ModuleCall, Operation, Save, Tape
from ortlab._ir.fragment import Slot
from ortlab._step.times import Work

from .checkpoint_solver import Savings
from .modules import ModuleTree
from .uses import NOTHING, Use

UsesByRun = dict[tuple[int, Site], Use]  # by the moment of their event


def region_runs(*calls: CallLog) -> Iterator[tuple[GraphCall, Site, RegionRun]]:
    for event in (event for call in calls for event in call.events):
        if isinstance(event, GraphCall):
            for step, run in zip(event.program.steps, event.runs, strict=False):
                if isinstance(step, Site) and isinstance(run, RegionRun):
                    yield event, step, run


def uses_of(*calls: CallLog) -> UsesByRun:
    """The runs that stash. Each knows which memory it shares with others."""
    uses = {}
    for event, site, run in region_runs(*(each for call in calls for each in call.runs_with_stash)):
        if run.variant and run.differentiable:
            sizes = tuple(event.sizes[symbol] for symbol in site.fragment.symbols)
            use = uses[event.moment, site] = Use.of(site, event.scope, sizes, run.variant.flow)
            bindings = event.bindings
            visible = zip([*use.flow.inputs, use.flow.result], [*site.operands, site.result], strict=True)
            use.buffers = {
                name: (event.buffer(value), meta.info(bindings).nbytes)
                for name, value in visible
                if name not in use.weights and (meta := value.storages[0].meta or value.meta)
            }
    return uses


def activations_in(saved: Saved, step: Op | Site, call: GraphCall) -> Iterator[tuple[Hashable, int]]:
    """Of the buffers in a step's log, which may be that of an equal run. Their names hold for the whole step."""
    visible = [*step.operands, step.result]
    for buffer, size in saved:
        if not isinstance(buffer, Slot):
            yield (call.moment, step.result, buffer), size
        elif not visible[buffer.index].resident:
            yield call.buffer(visible[buffer.index]), size


class CallSavings(Savings):
    """Made from the calls of one step. Only what ran in a traced graph can be put under a checkpoint."""

    def __init__(self, calls: Sequence[CallLog], modules: ModuleTree) -> None:
        self.modules = modules
        self.tape = Tape(modules.device, modules.dtype, modules.classes)
        self.steps: list[Work] = []  # of each operation
        self._indices: dict[Hashable, int] = {}
        for call_log in calls:
            uses = uses_of(call_log)
            for event in (call_log.stands_for or call_log).events:
                if isinstance(event, GraphCall):
                    self._graph_call(event, uses)
                elif isinstance(event, EagerOp | PythonOpCall):
                    saved = [self._buffer(*each) for each in event.log.saved]
                    self._add((event.moment, 0), Operation(event.name, event.module, tuple(saved)), saved)
        self.tape.forward_end = self.tape.now
        super().__init__(self.tape)
        self.sizes = self.tape.sizes()

    def _buffer(self, identity: Hashable, nbytes: int, is_made: bool = False) -> int:
        if identity not in self._indices:
            self._indices[identity] = len(self.tape.buffers)
            born = self.tape.now if is_made else -1
            self.tape.buffers.append(Buffer((nbytes,), 1, "activations", born, NEVER, last_read=born))
        return self._indices[identity]

    def _values(self, values: Iterable[Value], call: GraphCall, is_made: bool = False) -> tuple[int, ...]:
        found = []
        for value in values:
            if value.storages and not value.resident and (meta := value.storages[0].meta or value.meta):
                found.append(self._buffer(call.buffer(value), meta.info(call.bindings).nbytes, is_made))
        return tuple(found)

    def _logged(self, saved: Saved, step: Op | Site, call: GraphCall) -> list[int]:
        found = []
        for identity, size in activations_in(saved, step, call):
            found.append(self._buffer(identity, size, is_made=True))
            self.tape.buffers[found[-1]].shape = (size,)
        return found

    def _add(self, key: Work, operation: Operation, saved: Sequence[int]) -> None:
        """What an operation only reads is saved before it runs, so a second run can stop short of it."""
        now = self.tape.now
        self.tape.saves += [Save(each, now, saver=now) for each in saved if each not in operation.made]
        self.tape.saves += [Save(each, now + 1, saver=now) for each in saved if each in operation.made]
        self.tape.operations.append(operation)
        self.steps.append(key)

    def _graph_call(self, call: GraphCall, uses: UsesByRun) -> None:
        tape = self.tape
        marks = []
        for at, (step, run) in enumerate(zip(call.program.steps, call.runs, strict=False)):
            marks.append((tape.now, len(tape.saves)))
            if isinstance(step, Site):
                assert isinstance(run, RegionRun)
                self._region((call.moment, at), call, step, run, uses.get((call.moment, step)))
            else:
                assert not isinstance(run, RegionRun)
                self._operator((call.moment, at), call, step, run or OpLog())
        marks.append((tape.now, len(tape.saves)))
        for segment in call.program.segments(call.scope):
            if segment.can_repeat and segment.steps.stop < len(marks):
                operations, saves = map(range, marks[segment.steps.start], marks[segment.steps.stop])
                tape.calls.append(ModuleCall(segment.path, operations, saves))

    def _operator(self, key: Work, call: GraphCall, op: Op, log: OpLog) -> None:
        module = call.scope.module_of(op.origin)
        reads = self._values(op.operands, call)
        first_new = len(self.tape.buffers)
        products = self._logged(log.products, op, call)
        results = self._values([op.result], call, is_made=True)
        saved = self._logged(log.saved, op, call)
        for each in set(products) & set(results):
            self.tape.buffers[each].is_overwritten = not op.result.is_intact
        others = tuple(each for each in range(first_new, len(self.tape.buffers)) if each not in products)
        if products:
            operation = Operation(op.name, module, reads, tuple(products), log.flops)
            self._add(key, operation, [each for each in saved if each not in others])
        if others or not products:
            is_view = op.is_view or not (others or op.writes or saved)
            operation = Operation(op.name, module, reads, others, is_view=is_view)
            self._add(key, operation, [each for each in saved if each in others or not products])

    def _region(self, key: Work, call: GraphCall, site: Site, run: RegionRun, use: Use | None) -> None:
        reads = self._values(site.operands, call)
        first_new = len(self.tape.buffers)
        self._values([site.result], call, is_made=True)
        saved = [each for log in run.logs for each in self._logged(log.saved, site, call)]
        if use:
            saved += [self._buffer(*use.buffer(name), True) for name in use.stash(NOTHING) if use.buffer(name)[1]]
        made = tuple(range(first_new, len(self.tape.buffers)))
        self._add(key, Operation("region", site.modules(call.scope)[-1], reads, made), saved)
