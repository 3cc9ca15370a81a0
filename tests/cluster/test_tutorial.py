"""docs/tutorial.md, followed command by command on the test cluster."""

import os
import re
import subprocess

import pytest
from google.protobuf import text_format

from tests.cluster.cluster import ROOT, SYSTEM, Namespace
from tritune.triton.config import ModelConfig

PAGE = (ROOT / "docs/tutorial.md").read_text()
TUTORIAL = Namespace("tutorial")
BETWEEN_BLOCKS = "--- end of block ---"


def blocks():
    """The page's shell blocks, without those for the reader's own cluster."""
    sections = re.split(r"(?m)^(?=##+ )", PAGE)
    ours = (section for section in sections if not section.startswith("### On your own cluster"))
    return [block for section in ours for block in re.findall(r"(?s)```sh\n(.*?)```", section)]


def follow(commands, folder):
    """What each block printed. They run in one shell, with a reader's pause for a Service to catch up."""
    script = "".join(f"{block}echo '{BETWEEN_BLOCKS}'; sleep 2\n" for block in commands)
    # The page has to name the cluster and the command's folder itself.
    path = [entry for entry in os.environ["PATH"].split(os.pathsep) if not entry.startswith(str(ROOT))]
    environment = os.environ | {"PATH": os.pathsep.join(path), "KUBECONFIG": os.devnull, "TMPDIR": str(folder)}
    environment["KUBECACHEDIR"] = str(folder / "kubectl-cache")
    shell = ["bash", "-euo", "pipefail", "-c", script]
    done = subprocess.run(shell, cwd=ROOT, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    assert done.returncode == 0, f"This block failed:\n{commands[done.stdout.count(BETWEEN_BLOCKS)]}"
    return done.stdout.split(f"{BETWEEN_BLOCKS}\n")[:-1]


@pytest.fixture
def free_namespace():
    """The page deletes its namespace, so it must not be that of someone who is following it."""
    assert not SYSTEM.kubectl("get", f"namespace/{TUTORIAL.name}", "--ignore-not-found")
    yield
    SYSTEM.kubectl("delete", f"namespace/{TUTORIAL.name}", f"pv/{TUTORIAL.name}.models", "--ignore-not-found")


@pytest.mark.long
@pytest.mark.alone
@pytest.mark.usefixtures("free_namespace")
def test_the_tutorial_ends_with_a_deployment_that_serves_the_tuned_config(tmp_path):
    commands = blocks()
    printed = list(zip(commands, follow(commands, tmp_path), strict=True))

    (result,) = (output for block, output in printed if "get profilejobs" in block)
    assert re.search(r"scorer +Succeeded +Improved", result)
    (written,) = tmp_path.glob("*/models/scorer/config.pbtxt")
    tuned = text_format.Parse(written.read_text(), ModelConfig()).max_batch_size
    assert tuned > 1
    assert f"+max_batch_size: {tuned}  # clients send one row at a time\n" in result

    before, after = (output for block, output in printed if "get --raw" in block)
    assert f"```text\n{before}```" in PAGE
    assert after == f'"max_batch_size":{tuned}\n"dynamic_batching"\n'

    assert f"<<END\n{written.with_name('config.pbtxt.1.bak').read_text()}END\n" in PAGE
    assert [report.read_text().count("</html>") for report in tmp_path.glob("*/report.html")] == [1]
