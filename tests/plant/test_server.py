import asyncio
import json
import socket
import subprocess
import sys
import time

import pytest
from mcp import Client, StdioServerParameters

from spin_dspy.data.plant.agents import AGENT_BY_KEY, ORDERS, PLANT_AGENTS
from spin_dspy.data.plant.config import mcp_config
from spin_dspy.data.plant.server import build_server
from spin_dspy.plan.agents import ASSETOPSBENCH_AGENTS


def test_the_default_agents_names_fit_the_plant():
    names = [agent.name for agent in ASSETOPSBENCH_AGENTS]
    assert [agent.name for agent in PLANT_AGENTS] == list(mcp_config()["mcpServers"]) == names


@pytest.mark.parametrize("key", AGENT_BY_KEY)
def test_a_server_describes_itself_and_marks_what_writes(key):
    async def describe():
        async with Client(build_server(key)) as client:
            return client.instructions, (await client.list_tools()).tools

    instructions, tools = asyncio.run(describe())
    assert instructions == AGENT_BY_KEY[key].description
    assert 3 <= len(tools) <= 5
    writers = [tool.name for tool in tools if not tool.annotations.read_only_hint]
    assert writers == (["open_work_order"] if AGENT_BY_KEY[key].side_effects else [])


async def open_and_look_up(server):
    async with Client(server) as client:
        order = {"asset": "bag conveyor", "problem": "squeak", "priority": "low"}
        await client.call_tool("open_work_order", order)
        found = await client.call_tool("get_work_order", {"number": 741})
        assert "squeak on the Bag Conveyor" in found.content[0].text
        for name, arguments in [
            ("get_work_order", {"number": 1}),
            ("get_work_order", {}),
            ("x", {}),
        ]:
            failed = await client.call_tool(name, arguments)
            assert failed.is_error
            assert list(json.loads(failed.content[0].text)) == ["error"]


def test_stdio(tmp_path):
    asyncio.run(open_and_look_up(StdioServerParameters(**mcp_config()["mcpServers"][ORDERS])))
    assert not list(tmp_path.iterdir())


def test_streamable_http():
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    command = [sys.executable, "-m", "spin_dspy.data.plant.server", "orders", "--http", str(port)]
    with subprocess.Popen(command) as server:
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            asyncio.run(open_and_look_up(f"http://127.0.0.1:{port}/mcp"))
        finally:
            server.terminate()


def test_a_server_loads_no_heavy_library():
    code = "import sys, spin_dspy.data.plant.server; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"dspy", "numpy", "mlflow", "networkx"} & set(loaded)
