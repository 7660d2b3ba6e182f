// The conversation: sends it with each new message, and shows the reply as it arrives.

import { postForEvents } from "./api.js";
import { enableComposer, restore, showBusy, showRefusal, startComposer } from "./composer.js";
import { byId, element } from "./dom.js";
import { Reply } from "./reply.js";

const transcript = byId("transcript");

let model;
let history = [];
let running = null; // the AbortController of the reply that is arriving
let followedTo = 0; // the scroll position, or null once the reader has left the end

export function startChat() {
  startComposer(ask);
  byId("stop").addEventListener("click", () => running?.abort());
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !event.isComposing) running?.abort();
  });
  byId("clear").addEventListener("click", () => {
    running?.abort();
    history = [];
    transcript.replaceChildren();
    showRefusal("");
    byId("message").focus();
  });
}

export function chatWith(server) {
  model = server.model;
  enableComposer(server);
}

async function ask(draft) {
  const conversation = history; // "New chat" may replace it meanwhile
  const [question, asked, reply] = [userMessage(draft), questionNode(draft), new Reply()];
  const { signal } = (running = new AbortController());
  reply.draw();
  transcript.append(asked, reply.node);
  followEnd();
  setBusy(true);

  // Tokens can come much faster than frames.
  let frame = 0;
  const draw = () => {
    frame = 0;
    noteScroll();
    reply.draw();
    if (followedTo !== null) followEnd();
  };
  try {
    for await (const chunk of postForEvents("v1/chat/completions", body([...conversation, question]), signal)) {
      reply.take(chunk);
      frame ||= requestAnimationFrame(draw);
    }
  } catch (error) {
    if (signal.aborted) reply.ending = "Stopped";
    else reply.error = error.message;
  }

  if (reply.isEmpty && (signal.aborted || reply.error)) {
    asked.remove();
    reply.node.remove();
    restore(draft);
    showRefusal(reply.error);
  } else {
    conversation.push(question, { role: "assistant", content: reply.content, reasoning_content: reply.reasoning });
    draw();
  }
  running = null;
  setBusy(false);
}

function body(messages) {
  const enable_thinking = { on: true, off: false }[byId("thinking").value];
  return { model, messages, enable_thinking, stream: true, timings_per_token: true, return_progress: true };
}

function userMessage({ text, images }) {
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: parts.length ? [...parts, { type: "text", text }] : text };
}

function questionNode({ text, images }) {
  const pictures = images.map(({ name, url }) => element("img", { src: url, alt: name }));
  return element("article", { class: "question" }, ...pictures, element("p", {}, text));
}

function setBusy(busy) {
  transcript.setAttribute("aria-busy", busy); // so that a screen reader waits for the whole reply
  showBusy(busy);
}

/** Any move upwards lets go of the end, however small, or a fast reply would pull the reader back. */
function noteScroll() {
  const { scrollTop, scrollHeight, clientHeight } = transcript;
  const atEnd = scrollHeight - scrollTop - clientHeight < 2;
  followedTo = atEnd || (followedTo !== null && scrollTop >= followedTo) ? scrollTop : null;
}

function followEnd() {
  transcript.scrollTop = transcript.scrollHeight;
  followedTo = transcript.scrollTop;
}
