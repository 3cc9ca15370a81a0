"""An LLM's load behind the LoadGenerator protocol."""

from collections.abc import Mapping
from dataclasses import dataclass

from pydantic import TypeAdapter, ValidationError

from tritune.api.metrics import Metric
from tritune.api.reasons import Reason
from tritune.api.results import Traffic
from tritune.loadgen.generator import (
    INPUT_FILE,
    LLM_MODULE,
    REPORT_FILE,
    Endpoints,
    GeneratorError,
    LoadCall,
    LoadOutput,
    Report,
    Windows,
)
from tritune.loadgen.llm.task import Task
from tritune.loadgen.perf_analyzer.generator import failure_of, require_answers
from tritune.triton.inputs.plan import InputPlan

REPORT = TypeAdapter(Report)


@dataclass(frozen=True)
class TokenStreams:
    version: int
    limits: Mapping[Metric, float]
    args: tuple[str, ...] = ()

    def call(self, server: Endpoints, inputs: InputPlan, traffic: Traffic, windows: Windows, seed: int = 0) -> LoadCall:
        task = Task(
            address=server.grpc,
            version=self.version,
            traffic=traffic,
            lead_in=windows.lead_in,
            requests=windows.requests,
            seed=seed,
            percentile=windows.percentile,
            limits=dict(self.limits),
            args=self.args,
        )
        return LoadCall((task.model_dump_json(exclude_defaults=True), INPUT_FILE, REPORT_FILE), inputs, LLM_MODULE)

    def read(self, output: LoadOutput) -> Report:
        require_answers(output)
        if not output.report.strip():
            raise failure_of(output)
        try:
            return REPORT.validate_json(output.report)
        except ValidationError as error:
            raise GeneratorError(Reason.LOAD_GENERATOR_FAILED, "Its report was cut short.") from error
