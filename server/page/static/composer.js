// The box that a message is written in: its text, its images and its buttons.

import { byId, element } from "./dom.js";

const [form, message, files] = [byId("composer"), byId("message"), byId("files")];

let images = []; // each has a name, and a data URL

/** `onSend` gets the draft, which has `text` and `images`, and the box is emptied. */
export function startComposer(onSend) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    const draft = { text: message.value, images };
    if (byId("send").hidden || byId("send").disabled || !(draft.text.trim() || images.length)) return;
    message.value = "";
    showImages([]);
    showRefusal("");
    onSend(draft);
  });
  message.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  });

  byId("attach").addEventListener("click", () => files.click());
  files.addEventListener("change", () => {
    attach([...files.files]);
    files.value = "";
  });
  message.addEventListener("paste", (event) => {
    // An office program also puts a picture of copied text on the clipboard.
    if (!event.clipboardData.types.includes("text/plain")) attach([...event.clipboardData.files]);
  });
  // A file that is dropped anywhere else would replace the page, and the conversation with it.
  for (const type of ["dragover", "drop"]) {
    document.addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      if (type === "drop") attach([...event.dataTransfer.files]);
    });
  }
}

export function enableComposer({ vision }) {
  byId("send").disabled = false;
  byId("attach").hidden = !vision;
}

export function showBusy(busy) {
  const [leaving, coming] = busy ? [byId("send"), byId("stop")] : [byId("stop"), byId("send")];
  if (document.activeElement === leaving) message.focus();
  [leaving.hidden, coming.hidden] = [true, false];
}

export function showRefusal(text) {
  byId("refusal").textContent = text;
  byId("refusal").hidden = !text;
}

/** Puts a draft that got no answer back, before whatever has been written since. */
export function restore(draft) {
  message.value = [draft.text, message.value].filter(Boolean).join("\n");
  showImages([...draft.images, ...images]);
}

async function attach(chosen) {
  showRefusal("");
  for (const file of chosen) {
    if (byId("attach").hidden) return showRefusal("This server takes no images. Start it with --vision.");
    try {
      const url = await dataUrl(file);
      await element("img", { src: url }).decode();
      showImages([...images, { name: file.name, url }]);
    } catch {
      showRefusal(`${file.name} is not an image that this browser can read.`);
    }
  }
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file);
  });
}

function showImages(shown) {
  images = shown;
  byId("attachments").replaceChildren(...images.map(thumbnail));
}

function thumbnail(image) {
  const picture = element("img", { src: image.url, alt: `Remove ${image.name}` });
  const button = element("button", { type: "button" }, picture);
  button.addEventListener("click", () => {
    showImages(images.filter((other) => other !== image));
    message.focus();
  });
  return button;
}
