import { EXTERNAL, type Link } from "../graph/graph.ts";

/** A tensor with more consumers in one group, such as a mask, would cover it with edges. */
const MAX_DRAWN_CONSUMERS = 5;

/**
 * Removes duplicate links, and splits the rest into edges and stubs.
 * A tensor with a high fan-out keeps only the edges to its first consumer and out of the group.
 */
export function partitionLinks(links: Link[]): { edgeLinks: Link[]; stubLinks: Link[] } {
  const consumersByTensor = new Map<number, Set<number>>();
  const uniqueLinks: Link[] = [];
  for (const link of links) {
    const consumers = consumersByTensor.get(link.tensor) ?? new Set();
    if (consumers.has(link.target)) continue;
    consumers.add(link.target);
    consumersByTensor.set(link.tensor, consumers);
    uniqueLinks.push(link);
  }

  const edgeLinks: Link[] = [];
  const stubLinks: Link[] = [];
  for (const link of uniqueLinks) {
    const consumers = consumersByTensor.get(link.tensor) as Set<number>;
    const [firstConsumer] = consumers;
    const hasHighFanOut = consumers.size > MAX_DRAWN_CONSUMERS;
    const isAlwaysDrawn = link.target === firstConsumer || link.target === EXTERNAL;
    if (hasHighFanOut && !isAlwaysDrawn) stubLinks.push(link);
    else edgeLinks.push(link);
  }
  return { edgeLinks, stubLinks };
}
