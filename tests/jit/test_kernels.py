import os
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pytest

from kallen.jit import cache, elementary_functions
from kallen.jit.control_flow import iterate_blocks, iterate_grouped_blocks
from kallen.jit.kernel import lane_kernel, scalar_kernel
from kallen.jit.signatures import Float, FloatArray1D, FloatArray2D, Int, IntArray1D
from kallen.jit.table_list import TableList
from kallen.runtime.device import CPU
from kallen.runtime.disk_cache import load_or_compute
from kallen.runtime.grouping import RowGroups, group_rows
from kallen.runtime.simulated_device import open_simulated_device


@lane_kernel()
def evaluate_elementary_functions(arguments: FloatArray2D, results: FloatArray2D) -> None:
    for rows in iterate_blocks(0, arguments.shape[0]):
        x, positive, y = (arguments[rows, k] for k in range(3))
        values = [
            elementary_functions.exp(x),
            elementary_functions.expm1(x),
            elementary_functions.log(positive),
            elementary_functions.log1p(positive),
        ]
        for k, value in enumerate([*values, elementary_functions.atan2(y, x), *elementary_functions.sincos_turns(y)]):
            results[rows, k] = value


def test_elementary_functions_match_numpy():
    rng = np.random.default_rng(1)
    n = 100_003
    x = rng.choice([-1, 1], n) * 10 ** rng.uniform(-12, 2.8, n)
    positive = np.where(rng.random(n) < 0.5, 10 ** rng.uniform(-300, 300, n), rng.uniform(0.5, 2, n))
    y = rng.uniform(-1, 1, n)
    results = np.empty((n, 7))
    evaluate_elementary_functions(np.column_stack([x, positive, y]), results)
    exact = np.column_stack([np.exp(x), np.expm1(x), np.log(positive), np.log1p(positive), np.arctan2(y, x)])
    np.testing.assert_allclose(results[:, :5], exact, rtol=1e-15)
    sine_and_cosine = np.column_stack([np.sin(2 * np.pi * y), np.cos(2 * np.pi * y)])
    np.testing.assert_allclose(results[:, 5:], sine_and_cosine, rtol=0, atol=1e-15)


class Line(NamedTuple):
    slope: Float
    offsets: IntArray1D


@scalar_kernel
def evaluate_line(line: Line, count: Int, results: FloatArray1D) -> int:
    for index in range(count):
        results[index] = line.slope * index + line.offsets[index]
    return len(results) - count


def test_scalar_kernel_accepts_named_tuples_and_returns_integer():
    results = np.zeros(5)
    assert evaluate_line(Line(0.5, np.array([1, 2, 3])), np.int64(3), results) == 2
    assert results.tolist() == [1, 2.5, 4, 0, 0]


@pytest.mark.parametrize("offsets", [np.ones(3), np.ones((3, 1), int), np.ones(6, int)[::2], np.ones(3, ">i8"), [1]])
def test_kernel_rejects_array_of_wrong_type(offsets):
    with pytest.raises(TypeError, match="line.offsets of evaluate_line must be a C-contiguous 1-d int64 array"):
        evaluate_line(Line(0.5, offsets), 3, np.zeros(3))


def test_kernel_rejects_float_for_integer():
    with pytest.raises(TypeError, match="integer"):
        evaluate_line(Line(0.5, np.ones(3, int)), 2.5, np.zeros(3))


@lane_kernel()
def evaluate_lines(lines: TableList[Line], groups: RowGroups, results: FloatArray1D) -> None:
    for index, rows in iterate_grouped_blocks(*groups):
        line = lines[index]
        results[rows] = line.slope * rows + line.offsets[line.offsets.shape[0] - 1]


@pytest.mark.parametrize("device", [CPU, open_simulated_device()], ids=["cpu", "simulated gpu"])
def test_table_list_gives_each_group_its_table(device):
    lines = TableList([Line(0.5, np.array([1, 2])), Line(-1.0, np.array([7]))])
    results = device.xp.zeros(5)
    evaluate_lines(lines, group_rows(device.upload(np.array([1, 0, -1, 0, 1])), 2), results)
    assert results.tolist() == [7, 2.5, 0, 3.5, 3]


def double_values(values: FloatArray1D) -> None:
    for rows in iterate_blocks(0, values.shape[0]):
        values[rows] = 2 * values[rows]


def run_new_kernel():
    lane_kernel(1)(double_values)(values := np.arange(3.0))
    return values.tolist()


def truncate(content):
    return content[: len(content) // 2]


def flip_one_bit(content):
    return content[:-9] + bytes([content[-9] ^ 1]) + content[-8:]


@pytest.mark.parametrize("corrupt", [truncate, flip_one_bit, lambda content: b""])
def test_corrupt_cache_entries_are_rebuilt(tmp_path, monkeypatch, corrupt):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("KALLEN_CACHE_DIR", "~/cache")
    assert run_new_kernel() == [0, 2, 4] and load_or_compute("key", lambda: "x" * 99) == "x" * 99
    assert load_or_compute("key", lambda: "not cached") == "x" * 99
    paths = [*tmp_path.glob("cache/kernels/*double_values*"), *tmp_path.glob("cache/setups/*")]
    contents = [path.read_bytes() for path in paths]
    for path, content in zip(paths, contents):
        path.write_bytes(corrupt(content))
    assert run_new_kernel() == [0, 2, 4] and load_or_compute("key", lambda: "x" * 99) == "x" * 99
    assert len(paths) == 2 and [path.read_bytes() for path in paths] == contents


def test_unwritable_cache_only_logs_warning(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("KALLEN_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert run_new_kernel() == [0, 2, 4] and "KALLEN_CACHE_DIR" in caplog.text


def test_cache_key_covers_modules_in_multi_name_imports():
    dependencies = cache.find_dependencies("kallen.amplitudes.contractions")
    assert {
        "kallen.amplitudes.wavefunctions",
        "kallen.models.lorentz",
        "kallen.kinematics.four_vectors",
    } <= dependencies


def test_disabled_numba_jit_is_refused_by_name(tmp_path):
    program = "import kallen, sys; kallen.read_events(sys.argv[1])"
    (path := tmp_path / "events.lhe").write_text("<LesHouchesEvents>\n<init>\n11 -11 1 1 0 0 0 0 3 1\n1 1 1 1\n</init>")
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1", "KALLEN_CACHE_DIR": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", program, path], env=environment, capture_output=True, text=True)
    assert result.returncode == 1 and "unset NUMBA_DISABLE_JIT" in result.stderr
