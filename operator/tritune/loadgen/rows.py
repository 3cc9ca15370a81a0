"""The same requests, sent to a config that declares their first dimension as the batch dimension."""

from dataclasses import dataclass

from tritune.api.results import Traffic
from tritune.loadgen.generator import Endpoints, LoadCall, LoadGenerator, LoadOutput, Report, Windows
from tritune.triton.inputs.plan import InputPlan


@dataclass(frozen=True)
class InRows:
    """Throughput still counts requests, as it does under the user's own config."""

    generator: LoadGenerator
    rows: int

    def call(self, server: Endpoints, inputs: InputPlan, traffic: Traffic, windows: Windows, seed: int = 0) -> LoadCall:
        stacked = traffic.model_copy(update={"client_batch_size": self.rows})
        return self.generator.call(server, inputs.model_copy(update={"rows": self.rows}), stacked, windows, seed)

    def read(self, output: LoadOutput) -> Report:
        return self.generator.read(output).with_throughput_times(1 / self.rows)
