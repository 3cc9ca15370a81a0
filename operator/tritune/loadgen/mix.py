"""Request bodies with all their rows, sent through the model's relay."""

from dataclasses import dataclass, replace

from tritune.api.metrics import Metric
from tritune.api.results import Traffic
from tritune.loadgen.generator import Endpoints, LoadCall, LoadGenerator, LoadOutput, Report, Windows
from tritune.loadgen.perf_analyzer.report import members_queue_ms
from tritune.triton.inputs.plan import InputPlan


@dataclass(frozen=True)
class Mix:
    """Its reports read as if the model had been called directly, and throughput counts rows."""

    generator: LoadGenerator
    relay: str
    mean_rows: float

    def call(self, server: Endpoints, inputs: InputPlan, traffic: Traffic, windows: Windows, seed: int = 0) -> LoadCall:
        whole, relayed = (
            inputs.model_copy(update={"whole_bodies": True}),
            traffic.model_copy(update={"name": self.relay}),
        )
        return self.generator.call(server, whole, relayed, windows, seed)

    def read(self, output: LoadOutput) -> Report:
        report = self.generator.read(replace(output, log=output.log.replace(f"in ensemble '{self.relay}', ", "")))
        readings = dict(report.readings)
        if Metric.NETWORK_TIME in readings:
            queue = readings.get(Metric.QUEUE_TIME, 0)
            moved = min(readings[Metric.NETWORK_TIME], max(members_queue_ms(output.log) - queue, 0))
            readings |= {Metric.NETWORK_TIME: readings[Metric.NETWORK_TIME] - moved, Metric.QUEUE_TIME: queue + moved}
        return replace(report, readings=readings).with_throughput_times(self.mean_rows)
