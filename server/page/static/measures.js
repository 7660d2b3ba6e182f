// What each chart shows. The server reports totals, so a rate or a share comes from two snapshots.
//
//   series   names, of which the first gives the headline
//   values   one for each series, or null. `change(read)` is by how much a total grew since the snapshot before
//   summary  a line about the whole run, in place of a legend
//   top      the least top of the scale
//   off      why the server has nothing of the kind

import { count, duration, percent, rate, written } from "./units.js";

const TIERS = ["device", "host", "disk"];

const ratio = (part, whole) => (whole > 0 ? part / whole : null);
const perSecond = (change, read) => ratio(change(read), change((at) => at.uptime_seconds));
const total = (value) => written(count(value));
const share = (part, whole) => written(percent(part / whole));

export const MEASURES = [
  {
    title: "Output throughput",
    unit: rate,
    series: ["Output"],
    values: (change) => [perSecond(change, (at) => at.tokens.generated)],
    summary: ({ tokens, requests }) => `Tokens: ${total(tokens.generated)} · Replies: ${total(requests.completed)}`,
  },
  {
    title: "Prompt throughput",
    unit: rate,
    series: ["Prompt"],
    values: (change) => [perSecond(change, (at) => at.tokens.prefill)],
    summary: ({ tokens }) => `Computed: ${total(tokens.prefill)} · Reused: ${total(tokens.cached)}`,
  },
  {
    title: "Time to first token",
    unit: duration,
    series: ["Mean"],
    dots: true,
    values: (change) => [ratio(change((at) => at.first_token.seconds), change((at) => at.first_token.count))],
    summary: ({ first_token: first }) => first.count && `Mean: ${written(duration(first.seconds / first.count))}`,
  },
  {
    title: "Lanes",
    unit: count,
    series: ["Running", "Waiting"],
    values: (_, { lanes }) => [lanes.running, lanes.waiting],
    top: (server) => server.lanes,
  },
  {
    title: "Cache tiers in use",
    unit: percent,
    series: ["Device", "Host", "Disk"],
    values: (_, { cache: { tiers } }) => TIERS.map((name) => ratio(tiers[name].used_bytes, tiers[name].capacity_bytes)),
    top: () => 0.1,
  },
  {
    title: "Draft acceptance",
    unit: percent,
    series: ["Accepted"],
    values: (change) => [ratio(change((at) => at.drafts.accepted), change((at) => at.drafts.drafted))],
    summary: ({ drafts }) => `Overall: ${share(drafts.accepted, drafts.drafted)}`,
    top: () => 1,
    off: ({ drafts }) => !drafts.drafted && "Nothing has been drafted",
  },
  {
    title: "Expert hits",
    unit: percent,
    series: ["Hits"],
    values: (change) => [ratio(change(expertHits), change((at) => at.experts?.lookups ?? 0))],
    summary: (now) => now.experts.lookups && `Overall: ${share(expertHits(now), now.experts.lookups)}`,
    top: () => 1,
    off: ({ experts }) => !experts && "No experts are offloaded",
  },
];

function expertHits({ experts }) {
  return experts ? experts.lookups - experts.misses : 0;
}
