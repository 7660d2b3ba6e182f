// The little of Markdown that makes an answer readable: code, bold text and headings.
// Everything else is shown as it was written. Above all there are no links or images, which could carry a
// conversation to another site.

import { element } from "./dom.js";

const FENCE = /^\s*(`{3,})([^`]*)$/;
const HEADING = /^#{1,6} +(.+)/;
const SPAN = /(`[^`\n]+`|\*\*[^*\s][^*\n]*\*\*)/;

/** Makes `parent` show `text`. Blocks that have not changed stay, and so does a selection in them. */
export function renderMarkdown(parent, text) {
  const blocks = blocksOf(text).map(({ tag, lines }) => {
    const content = lines.join("\n");
    return element(tag, {}, ...(tag === "pre" ? [content] : content.split(SPAN).map(span)));
  });
  const firstChanged = blocks.findIndex((block, index) => !block.isEqualNode(parent.children[index] ?? null));
  const kept = firstChanged < 0 ? blocks.length : firstChanged;
  while (parent.children.length > kept) parent.lastChild.remove();
  parent.append(...blocks.slice(kept));
}

function blocksOf(text) {
  const blocks = [];
  let open = null;
  for (const line of text.split("\n")) {
    const [, fence, language] = line.match(FENCE) ?? [];
    const [, heading] = line.match(HEADING) ?? [];
    if (open?.fence) {
      if (fence?.startsWith(open.fence) && !language.trim()) open = null;
      else open.lines.push(line);
    } else if (fence) {
      blocks.push((open = { tag: "pre", lines: [], fence }));
    } else if (heading || !line.trim()) {
      if (heading) blocks.push({ tag: "h3", lines: [heading] });
      open = null;
    } else {
      if (!open) blocks.push((open = { tag: "p", lines: [] }));
      open.lines.push(line);
    }
  }
  return blocks;
}

/** `split` puts the matches at the odd places. */
function span(text, index) {
  if (index % 2 === 0) return text;
  return text.startsWith("`") ? element("code", {}, text.slice(1, -1)) : element("strong", {}, text.slice(2, -2));
}
