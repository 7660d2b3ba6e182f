// One reply: gathers the chunks of a Chat Completions stream, and shows what it has.

import { element, setText } from "./dom.js";
import { renderMarkdown } from "./markdown.js";
import { count, duration, percent, rate, written } from "./units.js";

export class Reply {
  content = "";
  reasoning = "";
  ending = ""; // why it is incomplete
  error = "";

  #began = performance.now();
  #firstTokenSeconds;
  #timings;
  #progress;
  #folded = false;

  #thoughts = element("p");
  #details = element("details", { class: "reasoning", open: "" }, element("summary", {}, "Reasoning"), this.#thoughts);
  #answer = element("div", { class: "answer" });
  #alert = element("p", { class: "error", role: "alert" });
  #footer = element("footer");
  node = element("article", { class: "reply" }, this.#details, this.#answer, this.#alert, this.#footer);

  get isEmpty() {
    return !this.content && !this.reasoning;
  }

  take(chunk) {
    const { delta, finish_reason } = chunk.choices[0];
    this.content += delta.content ?? "";
    this.reasoning += delta.reasoning_content ?? "";
    this.#timings = chunk.timings ?? this.#timings;
    this.#progress = chunk.prompt_progress ?? this.#progress;
    if (this.#timings?.predicted_n) this.#firstTokenSeconds ??= (performance.now() - this.#began) / 1000;
    if (finish_reason === "length") this.ending = "Cut off at the token limit";
  }

  draw() {
    // Only once, so that a reader who opens the reasoning again keeps it.
    if (this.content && !this.#folded) [this.#folded, this.#details.open] = [true, false];
    this.#details.hidden = !this.reasoning;
    this.#alert.hidden = !this.error;
    setText(this.#thoughts, this.reasoning);
    setText(this.#alert, this.error);
    renderMarkdown(this.#answer, this.content);
    const notes = Object.entries({ ...this.#figures(), ending: this.ending }).filter(([, text]) => text);
    this.#footer.replaceChildren(...notes.map(([name, text]) => element("span", { class: name }, text)));
  }

  #figures() {
    const [timings, progress] = [this.#timings, this.#progress];
    if (!timings?.predicted_n) {
      const read = progress && written(percent(progress.processed / progress.total));
      return { waiting: read ? `Reading the prompt: ${read}` : "Waiting" };
    }
    return {
      speed: timings.predicted_per_second && written(rate(timings.predicted_per_second)),
      tokens: `${written(count(timings.predicted_n))} ${timings.predicted_n === 1 ? "token" : "tokens"}`,
      first: `first in ${written(duration(this.#firstTokenSeconds))}`,
      cached: timings.cache_n && `${written(count(timings.cache_n))} cached`,
      drafts: timings.draft_n && `${written(percent(timings.draft_n_accepted / timings.draft_n))} of drafts accepted`,
    };
  }
}
