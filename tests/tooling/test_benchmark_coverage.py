"""The scale benchmark stays consistent with the pack's nodes and routes."""

import asyncio

import nodes
import pytest
from layout_control.nodes import LayoutControlExtension
from layout_control.nodes.editor_routes import ROUTES

from tools.benchmarks.scale import io_nodes
from tools.benchmarks.scale.workloads import GraphWorkload, RouteWorkload, create_setup_nodes, create_workloads
from tools.benchmarks.seeded_inputs import create_box_layout

# A new node or route needs either a workload or an entry here.
UNTIMED_BY_REASON = {
    "The cost does not depend on the layout or the images.": {
        "LayoutControlBox",
        "LayoutControlFetch",
        "LayoutControlInstruction",
        "LayoutControlRegionConditioning",
        "LayoutDiffuseLoader",
        "LayoutDiffuseSave",
    },
    "It takes under half a second on the large inputs, in addition to any sampling.": {
        "LayoutControlFromBoxes",
        "LayoutControlFromMasks",
        "LayoutControlFromSEGS",
        "LayoutControlGLIGEN",
        "LayoutControlRegionLoRA",
        "LayoutControlRegionMask",
        "LayoutControlScribble",
        "LayoutControlTextEncode",
        "LayoutDiffuseApply",
    },
    "It encodes one prompt and rasterizes one mask per region, and Layout Preview times the rasterization.": {
        "LayoutControlToConditioning"
    },
    "`run bench images` times it.": {"LayoutControlRegionImage"},
    "BoxDiff Sampler runs the same guidance.": {"BoxDiffApply"},
    "Layout Editor runs the same merge.": {"/layout_control/show"},
}


@pytest.fixture(scope="module")
def workloads():
    return list(create_workloads(create_box_layout(3), coco_json="").values())


@pytest.fixture(scope="module")
def graph_workloads(workloads):
    return [workload for workload in workloads if isinstance(workload, GraphWorkload)]


def test_every_node_and_route_is_timed_or_exempt(workloads, graph_workloads):
    node_ids = {node.GET_SCHEMA().node_id for node in asyncio.run(LayoutControlExtension().get_node_list())}
    timed = {node["class_type"] for workload in graph_workloads for node in workload.timed_nodes.values()}
    timed |= {workload.route for workload in workloads if isinstance(workload, RouteWorkload)}
    exempt = set().union(*UNTIMED_BY_REASON.values())
    assert timed | exempt == node_ids | set(ROUTES) | {"KSampler"}
    assert not timed & exempt


def test_workload_graphs_match_node_schemas(graph_workloads):
    node_classes = nodes.NODE_CLASS_MAPPINGS | io_nodes.NODE_CLASS_MAPPINGS
    setup_nodes = create_setup_nodes(create_box_layout(3))
    for workload in graph_workloads:
        graph = setup_nodes | workload.timed_nodes
        for key, node in graph.items():
            input_types = node_classes[node["class_type"]].INPUT_TYPES()
            required, optional = set(input_types["required"]), set(input_types.get("optional", ()))
            input_names = set(node["inputs"])
            if key in workload.timed_nodes and workload.unique_input != "run":
                input_names.add(workload.unique_input)
            assert required <= input_names <= required | optional, node["class_type"]
            for source_key, output_index in (value for value in node["inputs"].values() if isinstance(value, list)):
                assert output_index < len(node_classes[graph[source_key]["class_type"]].RETURN_TYPES)
