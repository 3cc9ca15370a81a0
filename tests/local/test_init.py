"""`tritune init` asks Triton for what a model's files do not say."""

import subprocess

import yaml

from tests.local.conftest import TRITUNE

MODEL = """
class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        config.add_input({"name": "samples", "data_type": "TYPE_FP32", "dims": [2, -1]})
        config.add_output({"name": "y", "data_type": "TYPE_FP32", "dims": [1]})
        config.set_max_batch_size(4)
        return config

    def execute(self, requests):
        return []
"""


def test_the_inputs_of_a_model_with_no_config_are_listed_and_a_broken_one_says_why_not(project):
    project.add({"sound/1/model.py": MODEL, "broken/1/model.py": "import no_such_package"})
    result = subprocess.run([TRITUNE, "init", "models"], cwd=project.folder, capture_output=True, text=True, check=True)
    broken, sound = yaml.safe_load(result.stdout)["spec"]["models"]
    assert sound["inputs"] == [{"name": "samples", "shape": [2, "FILL_IN"]}]
    assert broken == {"name": "broken"} and "no_such_package" in result.stderr
