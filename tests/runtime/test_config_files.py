import subprocess

from tritune.runtime.kubernetes.config_files import printing_command, read_printed

FILES = {"plain": 'name: "plain"\n', "-a b$x\\n": "/not a model\r\n\n# 名前", "empty": ""}


def printed(folder):
    return subprocess.run(printing_command(str(folder)), capture_output=True, check=True).stdout.decode()


def test_each_models_file_is_read_back_as_written(tmp_path):
    (tmp_path / "no-config").mkdir()
    for model, text in FILES.items():
        (tmp_path / model).mkdir()
        (tmp_path / model / "config.pbtxt").write_bytes(text.encode())
    assert read_printed(printed(tmp_path)) == FILES
    assert "plain" not in read_printed(printed(tmp_path)[:-8])


def test_a_missing_repository_is_left_for_triton_to_report(tmp_path):
    assert read_printed(printed(tmp_path / "absent")) == {}
