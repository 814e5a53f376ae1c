"""A server that a driver has launched: its keys, its paths and its end."""

import json
import os
import select
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.servers import sglang_python

pytestmark = pytest.mark.sglang
DRIVER = """
import json, sys
from megatron_rl.rollout import SGLangEngine

flags = {"skip_tokenizer_init": True, "download_dir": "~/downloads"}
engine = SGLangEngine.launch("~/model", python="./serve-python", device="cpu", flags=flags)
print(json.dumps([*engine.urls, engine.api_key]), flush=True)
for _ in sys.stdin:
    print(len(engine.generate([[3]], max_new_tokens=20, stop_token_ids=[])[0][0].tokens), flush=True)
"""


def read_line(driver):
    assert select.select([driver.stdout], [], [], 300)[0], "The driver hung."
    return driver.stdout.readline()


def test_a_launched_server_wants_a_fresh_key_outlasts_sigterm_and_ends_with_the_driver(tiny, tmp_path):
    shutil.copytree(tiny("llama"), tmp_path / "model")
    (tmp_path / "serve-python").write_text(f'#!/bin/sh\nexec {sglang_python()} "$@"\n')
    (tmp_path / "serve-python").chmod(0o755)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SGLANG_")}
    environment |= {"HOME": str(tmp_path), "SGLANG_TEACHER_API_KEY": "teacher-secret"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", DRIVER], cwd=tmp_path, env=environment, **pipes) as driver:
        try:
            url, key = json.loads(read_line(driver))
            [keeper] = [one for one in psutil.Process(driver.pid).children(True) if "_Keeper" in one.name()]
            [leader], family = keeper.children(), [keeper, *keeper.children(True)]
            log = Path(leader.environ()["MEGATRON_RL_FOLDER"], "log")

            body = {"input_ids": [3], "sampling_params": {"max_new_tokens": 1}}
            assert httpx.post(f"{url}/generate", json=body).status_code == 401
            info = httpx.get(f"{url}/server_info", headers={"Authorization": f"Bearer {key}"})
            assert info.json()["download_dir"] == str(tmp_path / "downloads")
            assert info.json()["incremental_streaming_output"]
            shown = " ".join([info.text, log.read_text(), *(word for one in family for word in one.cmdline())])
            assert key not in shown
            assert leader.environ()["SGLANG_ADMIN_API_KEY"] not in shown
            assert "SGLANG_TEACHER_API_KEY" not in leader.environ()

            for process in family:
                process.terminate()
            assert not psutil.wait_procs(family, timeout=8)[0]  # SGLang looks every 5 s whether it should end
            print(file=driver.stdin, flush=True)
            assert read_line(driver) == "20\n"
        finally:
            driver.kill()
    assert [one for one in psutil.wait_procs(family, timeout=60)[1] if one.status() != psutil.STATUS_ZOMBIE] == []
    shutil.rmtree(log.parent)
