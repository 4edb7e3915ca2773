// Follows links through subgraphs, reroutes and bypassed nodes.
//
// A node path is the list of subgraph nodes from the root graph to a node, followed by that node. An origin is where an
// input gets its value: `{ nodePath, widget }` for a widget, or `{ nodePath, slot }` for an output.

import { app } from "../../../scripts/app.js";

export const EDITOR_NODE_TYPE = "LayoutControlEditor";
/** Values of `node.mode`. */
const MODE_MUTED = 2;
const MODE_BYPASSED = 4;
/** Ends the traversal of a cycle. */
const MAX_LINK_DEPTH = 100;

/** For each subgraph id, the id of the subgraph node through which it was last opened. */
const openedInstanceIds = new Map();

export const recordSubgraphOpened = ({ subgraph, fromNode }) => openedInstanceIds.set(subgraph.id, fromNode.id);

export const getExecutionId = (nodePath) => nodePath.map(({ id }) => id).join(":");
/** Identifies an editor within its workflow. */
export const getEditorKey = (nodePath) => `${app.rootGraph.id} ${getExecutionId(nodePath)}`;
export const isMutedOrBypassed = ({ mode }) => mode === MODE_MUTED || mode === MODE_BYPASSED;
export const findWidget = (node, name) => node.widgets?.find((widget) => widget.name === name);
export const listGraphs = () => [app.rootGraph, ...app.rootGraph.subgraphs.values()];

/** Returns the node path of an execution id such as "12:3", or an empty list if the node does not exist. */
export function resolveNodePath(executionId) {
  const nodePath = [];
  for (const nodeId of executionId.split(":")) {
    const graph = nodePath.length ? nodePath.at(-1).subgraph : app.rootGraph;
    const node = graph?.getNodeById(nodeId);
    if (!node) return [];
    nodePath.push(node);
  }
  return nodePath;
}

/** Returns the subgraph nodes from the root graph to `graph`. Of several instances, it uses the one opened last. */
export function getSubgraphPath(graph) {
  if (graph.isRootGraph) return [];
  const instances = listGraphs().flatMap(({ nodes }) => nodes.filter(({ subgraph }) => subgraph === graph));
  const instance = instances.find(({ id }) => id === openedInstanceIds.get(graph.id)) ?? instances[0];
  return instance ? [...getSubgraphPath(instance.graph), instance] : [];
}

/** Returns the path of the node whose widget is promoted to input `slot`, or `nodePath` if there is no such node. */
export function resolvePromotedWidgetOwner(nodePath, slot) {
  const { subgraph } = nodePath.at(-1);
  const link = subgraph?.inputNode.slots[slot]?.getLinks()[0];
  const innerNode = link && subgraph.getNodeById(link.target_id);
  return innerNode ? resolvePromotedWidgetOwner([...nodePath, innerNode], link.target_slot) : nodePath;
}

function traceInput(nodePath, slot, depth = 0) {
  const node = nodePath.at(-1);
  const input = node?.inputs[slot];
  if (!input || depth > MAX_LINK_DEPTH) return undefined;
  // A subgraph node overrides this method to return the link behind its output of that index.
  const link = node.graph && window.LGraphNode.prototype.getInputLink.call(node, slot);
  if (link) return traceLink(nodePath.slice(0, -1), node.graph, link, depth + 1);
  const widget = input.widget && node.getWidgetFromSlot(input);
  return widget && { nodePath, widget };
}

function traceLink(subgraphPath, graph, link, depth) {
  const slot = link.origin_slot;
  if (link.originIsIoNode) return traceInput(subgraphPath, slot, depth);
  const node = graph.getNodeById(link.origin_id);
  if (!node || node.mode === MODE_MUTED) return undefined;
  const nodePath = [...subgraphPath, node];
  if (node.type === "Reroute") return traceInput(nodePath, 0, depth);
  if (node.mode === MODE_BYPASSED) {
    const hasOutputType = (input) => input?.type === node.outputs[slot].type;
    const inputSlot = hasOutputType(node.inputs[slot]) ? slot : node.inputs.findIndex(hasOutputType);
    return traceInput(nodePath, inputSlot, depth);
  }
  if (!node.subgraph) {
    // A virtual node, such as another pack's Get node, returns the link that it stands for.
    const virtualLink = node.isVirtualNode && node.getInputLink(slot);
    return virtualLink ? traceLink(subgraphPath, graph, virtualLink, depth + 1) : { nodePath, slot };
  }
  const innerLink = node.subgraph.outputNode.slots[slot].getLinks()[0];
  return innerLink && traceLink(nodePath, node.subgraph, innerLink, depth + 1);
}

/** Returns the origin of the input `name`, or undefined if it has neither an active link nor a widget. */
export function findInputOrigin(nodePath, name) {
  const node = nodePath.at(-1);
  const widget = findWidget(node, name);
  return traceInput(nodePath, node.findInputSlot(name)) ?? (widget && { nodePath, widget });
}

const isSerializedWidget = (widget) => widget.serialize !== false && widget.options?.serialize !== false;

/** Returns a flat list of the node types, output slots and widget values that `origin` depends on. */
export function collectUpstreamValues(origin, visitedIds = new Set()) {
  if (!origin) return [null];
  if (origin.widget) return [origin.widget.value];
  const { nodePath } = origin;
  const node = nodePath.at(-1);
  const executionId = getExecutionId(nodePath);
  if (visitedIds.has(executionId)) return [executionId];
  visitedIds.add(executionId);
  const widgetValues = (node.widgets ?? []).filter(isSerializedWidget).map(({ value }) => value);
  const inputValues = node.inputs.flatMap((_, slot) => collectUpstreamValues(traceInput(nodePath, slot), visitedIds));
  return [node.type, origin.slot, ...widgetValues, ...inputValues];
}
