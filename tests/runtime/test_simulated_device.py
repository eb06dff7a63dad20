import os
import subprocess
import sys

from reference import ROOT


def test_gpu_tests_pass_on_simulated_device():
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests/runtime/test_gpu.py"]
    environment = os.environ | {"NUMBA_ENABLE_CUDASIM": "1"}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout[-5000:]


def test_cli_exits_with_code_2_when_gpu_is_unavailable(tmp_path):
    command = [sys.executable, "-m", "kallen", "generate", "e+ e- > z h", "--energy", "240", "--device", "GPU"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 2 and "the device gpu cannot be used" in result.stderr and not list(tmp_path.iterdir())
