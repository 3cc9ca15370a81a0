"""A Model Analyzer config through `tritune run`, on real Triton and perf_analyzer."""

import json
import subprocess

from tests import models
from tests.local.conftest import Ended, Project

CONFIG = """\
model_repository: models
run_config_search_disable: yes
checkpoint_directory: checkpoints
latency_budget: 2000
triton_server_flags:
  log_verbose: False
  strict_model_config: True
  rate-limit: off
triton_server_environment:
  GREETING: two words
profile_models:
  m:
    cpu_only: true
    parameters:
      concurrency: '8'
    model_config_parameters:
      max_batch_size: [8]
      dynamic_batching:
        max_queue_delay_microseconds: 100
      parameters:
        mode:
          string_value: fast
    perf_analyzer_flags:
      shape: 'x:2,2'
      input-data: requests.json
      async: true
      max-threads: 2
      http-header: 'team:vision'
      grpc-compression-algorithm: none
"""


def test_the_files_flags_data_and_sweep_reach_the_server(tmp_path):
    checks = {
        "on_load": 'assert os.environ["GREETING"] == "two words"',
        "on_call": "assert all(x.tolist() == [[[1, 2], [3, 4]]] for x in xs)",
    }
    project = Project(tmp_path).add(models.sleeper("m", dims="-1, -1", **checks))
    (tmp_path / "requests.json").write_text('{"data": [{"x": [1, 2, 3, 4]}]}')
    (tmp_path / "config.yaml").write_text(CONFIG)
    command = [project.program, "run", "config.yaml", "-o", "json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=480)
    ended = Ended(done.returncode, json.loads(done.stdout or "{}").get("status", {}), done.stderr).succeeded()
    config = ended.config()
    assert (ended.best["outcome"], ended.best["concurrency"]) == ("Improved", 8)
    assert (config.max_batch_size, config.dynamic_batching.max_queue_delay_microseconds) == (8, 100)
    assert config.parameters["mode"].string_value == "fast"
    assert (tmp_path / "checkpoints/config/best/m.pbtxt").is_file()
