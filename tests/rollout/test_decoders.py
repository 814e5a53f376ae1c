import asyncio
import base64
import json
import subprocess
import sys

import numpy as np
import psutil
import pytest

from megatron_rl import RolloutError
from megatron_rl.rollout.sglang.decoders import LARGE_BYTES, Decoders

SMALL, LARGE = 10, LARGE_BYTES // 4
SCRIPT = """
import asyncio, json, os, psutil
from megatron_rl.rollout.sglang.decoders import LARGE_BYTES, Decoders

async def chunks():
    yield json.dumps({"meta_info": {"routed_experts": "A" * LARGE_BYTES}}).encode()

async def main():
    await Decoders().read(chunks())
    print(*(child.pid for child in psutil.Process().children()), flush=True)
    os._exit(0)

print("started", flush=True)
asyncio.run(main())
"""


def text(*routes):
    encoded = [base64.b64encode(one.astype("<i4").tobytes()).decode() for one in routes]
    return json.dumps(
        [{"output_ids": [at], "meta_info": {"routed_experts": one}} for at, one in enumerate(encoded)]
    ).encode()


async def chunks(whole, before_the_last=None):
    for start in range(0, len(whole), 50_000):
        if before_the_last and start + 50_000 >= len(whole):
            await before_the_last()
        yield whole[start : start + 50_000]


def helpers():
    children = (child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE)
    return [child for child in children if "decode_script" in " ".join(child.cmdline())]


def with_decoders(test):
    async def run():
        decoders = Decoders()
        try:
            await asyncio.wait_for(test(decoders), 60)
        finally:
            await decoders.close()
        assert helpers() == []

    asyncio.run(run())


@pytest.mark.parametrize(("size", "started"), [(SMALL, 0), (LARGE, 1)])
def test_routes_come_back_narrowed_and_only_large_replies_start_a_helper(size, started):
    draw = np.random.default_rng(0).integers
    routes = [np.append(draw(0, 100, size), edge) for edge in (255, 256, -1, 40_000)]

    async def test(decoders):
        for _ in range(2):
            found = await decoders.read(chunks(text(*routes)))
            assert [one["output_ids"] for one in found] == [[0], [1], [2], [3]]
            for one, wanted, kind in zip(found, routes, (np.uint8, np.int16, np.int16, np.int32), strict=True):
                np.testing.assert_array_equal(one["meta_info"]["routed_experts"], wanted.astype(kind), strict=True)
                assert one["meta_info"]["routed_experts"].flags.writeable  # torch warns otherwise
            assert len(helpers()) == started
        for bad, message in ((text(routes[0])[:-9], "Unterminated"), (b" " * 4 * size + b"[7]", "7 has no meta_info")):
            with pytest.raises(ValueError, match=message):
                await decoders.read(chunks(bad))

    with_decoders(test)


def test_more_replies_than_helpers_each_get_their_own_answer():
    async def test(decoders):
        found = await asyncio.gather(*(decoders.read(chunks(text(np.full(LARGE, at)))) for at in range(10)))
        assert [set(one["meta_info"]["routed_experts"]) for [one] in found] == [{at} for at in range(10)]
        assert len(helpers()) <= 8

    with_decoders(test)


@pytest.mark.parametrize("fault", ["cancelled", "killed"])
def test_a_read_that_ends_half_way_leaves_no_helper_and_does_not_spoil_the_next(fault):
    async def strike():
        [helper] = helpers()
        helper.kill() if fault == "killed" else asyncio.current_task().cancel()

    async def test(decoders):
        expected = (
            pytest.raises(RolloutError, match="status -9")
            if fault == "killed"
            else pytest.raises(asyncio.CancelledError)
        )
        with expected:
            await asyncio.create_task(decoders.read(chunks(text(np.full(LARGE, 1)), strike)))
        assert helpers() == []
        [found] = await decoders.read(chunks(text(np.full(LARGE, 2))))
        assert set(found["meta_info"]["routed_experts"]) == {2}

    with_decoders(test)


def test_a_helper_does_not_run_the_main_script_and_ends_when_that_dies(tmp_path):
    (tmp_path / "main.py").write_text(SCRIPT)
    # The helper shares the script's stderr, so this returns only when both have ended.
    done = subprocess.run([sys.executable, tmp_path / "main.py"], capture_output=True, text=True, timeout=120)
    started, helper = done.stdout.split()
    assert (started, helper.isdigit(), done.stderr) == ("started", True, "")


def test_a_helper_has_no_keys_and_outlasts_sigterm(monkeypatch):
    for name in ("SGLANG_API_KEY", "SGLANG_ADMIN_API_KEY", "SGLANG_TEACHER_API_KEY", "RAY_AUTH_TOKEN", "HF_TOKEN"):
        monkeypatch.setenv(name, "made-up")

    async def test(decoders):
        await decoders.read(chunks(text(np.zeros(LARGE))))
        [helper] = helpers()
        assert "made-up" not in helper.environ().values()
        helper.terminate()
        await decoders.read(chunks(text(np.zeros(LARGE))))
        assert helpers() == [helper]

    with_decoders(test)
