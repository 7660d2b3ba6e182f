// Starts the chat, and asks the server every second how it is doing.

import { getJson } from "./api.js";
import { Chart } from "./chart.js";
import { chatWith, startChat } from "./chat.js";
import { byId, setText } from "./dom.js";
import { MEASURES } from "./measures.js";
import { count, written } from "./units.js";

const charts = MEASURES.map((measure) => new Chart(measure));

let server = null;
let previous = null;
let lostTouch = true;

async function refresh() {
  const snapshot = await getJson("monitor/snapshot");
  // After a restart the totals begin again, and the model may be another.
  const wentBack = snapshot.uptime_seconds < previous?.uptime_seconds;
  if (wentBack || lostTouch) {
    const info = await getJson("monitor/info");
    if (wentBack || info.started_unix_ms !== server?.started_unix_ms) {
      [server, previous] = [info, snapshot];
      introduce(server);
      charts.forEach((chart) => chart.clear());
    }
  }
  charts.forEach((chart) => chart.add(previous, snapshot, server));
  [previous, lostTouch] = [snapshot, false];
  showStatus(snapshot.ready ? "Live" : "Unavailable");
}

function introduce({ model, device, max_context, vision }) {
  document.title = `${model} · NInfer`;
  setText(byId("model"), model);
  setText(byId("facts"), `${device} · ${written(count(max_context))} tokens of context`);
  chatWith({ model, vision });
}

function showStatus(text, reason = "") {
  setText(byId("status"), text);
  byId("status").title = reason;
  byId("status").classList.toggle("live", text === "Live");
  byId("charts").classList.toggle("stale", text !== "Live");
}

byId("charts").append(...charts.map((chart) => chart.node));
startChat();
// Polling, since a browser has six connections to a server for all of its tabs, and a stream would hold one in each.
for (;;) {
  await refresh().catch((error) => {
    lostTouch = true;
    showStatus("Offline", error.message);
  });
  await new Promise((resolve) => setTimeout(resolve, 1000));
}
