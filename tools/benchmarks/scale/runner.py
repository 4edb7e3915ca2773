"""Times workloads through the HTTP API of a ComfyUI server."""

import json
import time
import uuid
from collections.abc import Callable
from functools import partial

import nodes
import psutil
import requests

from docs.queue_layouts import queue_prompt, send_request, wait_for_outputs

from ...comfyui.workflows import Workflow
from .workloads import GraphWorkload, RouteWorkload

type Link = list[str | int]
"""A node's key and the index of one of its outputs."""

MAX_RUNS = 3
TARGET_TOTAL_SECONDS = 1.0
"""A workload is not repeated once its run count times its minimum time reaches this."""


class ServerRunner:
    """The server needs the nodes of io_nodes.py, and `--cache-classic`, which retains the previous graph's outputs."""

    def __init__(self, address: str, process_id: int, setup_nodes: Workflow) -> None:
        self._address = address
        self._server_process = psutil.Process(process_id)
        self._setup_nodes = setup_nodes

    def measure_cpu_seconds(self, workload: GraphWorkload | RouteWorkload) -> float:
        """Return the minimum over a few runs, because a short run may include an import or a garbage collection."""
        run_workload: Callable[[], None]
        if isinstance(workload, RouteWorkload):
            run_workload = partial(self._post_files, workload)
        else:
            self._cache_inputs(workload)
            run_workload = partial(self._execute_timed_nodes, workload)
        durations = []
        for run_count in range(1, MAX_RUNS + 1):
            start_time = self._read_cpu_time()
            run_workload()
            durations.append(self._read_cpu_time() - start_time)
            if min(durations) * run_count >= TARGET_TOTAL_SECONDS:
                break
        return min(durations)

    def _read_cpu_time(self) -> float:
        """Return the sum of the server's and the client's CPU seconds."""
        server_times = self._server_process.cpu_times()
        return float(server_times.user + server_times.system + time.process_time())

    def _post_files(self, workload: RouteWorkload) -> None:
        response = requests.post(self._address + workload.route, files=workload.files)
        response.raise_for_status()
        # Parsing a successful response would add to the client's CPU time.
        if response.content.startswith(b'{"error"'):
            raise RuntimeError(f"POST {workload.route} returned an error: {response.text}")

    def _cache_inputs(self, workload: GraphWorkload) -> None:
        """Execute the workload's setup nodes. This also frees the previous workload's outputs before timing starts."""
        links = [link for link in _get_links(workload.timed_nodes) if link[0] in self._setup_nodes]
        # The constant gives the graph an output node even if the workload has no linked input.
        self._execute_graph(_create_sinks([0, *links]))

    def _execute_timed_nodes(self, workload: GraphWorkload) -> None:
        graph = {
            key: {**node, "inputs": {**node["inputs"], workload.unique_input: uuid.uuid4().hex}}
            for key, node in workload.timed_nodes.items()
        }
        output_key = list(graph)[-1]
        if nodes.NODE_CLASS_MAPPINGS[graph[output_key]["class_type"]].RETURN_TYPES:
            graph |= _create_sinks([[output_key, 0]])
        executed_keys = self._execute_graph(graph)
        if executed_keys != workload.timed_nodes.keys():
            raise RuntimeError(
                f"ComfyUI executed the nodes {sorted(executed_keys)}; expected {sorted(workload.timed_nodes)}. "
                "Check that the server caches the setup nodes."
            )

    def _execute_graph(self, graph: Workflow) -> set[str]:
        """Run `graph` with the setup nodes that it depends on. Return the keys of the uncached nodes, except sinks."""
        while missing_keys := {str(key) for key, _ in _get_links(graph)} - graph.keys():
            graph = graph | {key: self._setup_nodes[key] for key in missing_keys}
        prompt_id = queue_prompt(self._address, graph)
        wait_for_outputs(self._address, prompt_id)
        history = json.loads(send_request(f"{self._address}/api/history/{prompt_id}"))[prompt_id]
        cached_keys = dict(history["status"]["messages"])["execution_cached"]["nodes"]
        return {key for key, node in graph.items() if key not in cached_keys and node["class_type"] != "ScaleSink"}


def _get_links(graph: Workflow) -> list[Link]:
    return [value for node in graph.values() for value in node["inputs"].values() if isinstance(value, list)]


def _create_sinks(values: list[Link | int]) -> Workflow:
    return {
        f"sink {index}": {"class_type": "ScaleSink", "inputs": {"value": value}} for index, value in enumerate(values)
    }
