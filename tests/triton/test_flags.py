import pytest

from tritune.api.reasons import Failure
from tritune.loadgen.perf_analyzer import flags
from tritune.triton import server_flags


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["--shape", "x:1"], "Remove --shape from load.args: use spec.models\\[\\].inputs"),
        (["--percentile=95"], "use load.stabilityPercentile"),
        (["-b4"], "use space.clientBatchSize"),
        (["-u", "elsewhere:8001"], "Remove -u"),
    ],
)
def test_a_load_flag_that_a_field_sets_is_refused_with_that_field(args, said):
    flags.check_user_flags(["--async", "--max-threads=8", "-H", "a:b"])
    with pytest.raises(Failure, match=said):
        flags.check_user_flags(args)


def test_a_server_flag_of_ours_is_refused():
    server_flags.check_user_flags(["--rate-limit=execution_count", "--model-load-thread-count=2"])
    with pytest.raises(Failure, match="Remove --load-model, --http-port from"):
        server_flags.check_user_flags(["--load-model=*", "--http-port", "80"])


@pytest.mark.parametrize("version", ["2.9.0", "2.19.0", "1.15.0"])
def test_a_release_without_config_overrides_is_refused_by_name(version):
    for supported in ("2.20.0", "2.100.0dev", "3.0.0", "0.0.0"):
        server_flags.require_release(supported, server_flags.OLDEST, "do that")
    with pytest.raises(Failure, match=rf"Triton {version} cannot do that\. .* 22\.03"):
        server_flags.require_release(version, server_flags.OLDEST, "do that")
