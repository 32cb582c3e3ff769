// Choosing a recording, and a span of it to in-paint or how far to vary it.

import { button, el, field, fill } from "./dom.js";
import { decoded } from "./loop.js";
import { peaksOf, player, silenceIn, waveform } from "./sound.js";

const DRAWN_RATE = 8000;
const MIN_DRAG_PIXELS = 4; // Less is a click.
const SET_BY_RECORDING = ["duration", "bars"];

export function recordingField(limits) {
  const file = el("input", { name: "recording", type: "file", accept: "audio/*,video/*", oninput: showFile });
  const seconds = { type: "number", min: 0, step: "any", oninput: showSpan };
  const from = el("input", { name: "from", ...seconds });
  const to = el("input", { name: "to", ...seconds });
  const vary = el("input", { name: "vary", type: "number", min: 0, max: 1, step: "any", placeholder: "0 to 1", oninput: showSpan });
  const marked = el("div", { class: "marked" });
  const wave = el("div", { class: "markable", onpointerdown: startDrag });
  const sound = el("div", { class: "heard" });
  const advice = el("p", { class: "quiet" });
  const tools = el(
    "fieldset",
    { class: "stack tight", hidden: true, disabled: true },
    wave,
    el("div", { class: "row" }, sound, button("Remove", remove)),
    advice,
    el("div", { class: "span" }, field("Start (s)", from), field("End (s)", to), field("Variation", vary)),
  );
  const element = el("div", { class: "wide stack tight" }, field("Recording to in-paint or vary", file), tools);
  element.control = file;
  let duration;

  async function showFile() {
    const [chosen] = file.files;
    silenceIn(sound);
    tools.hidden = tools.disabled = !chosen;
    for (const name of SET_BY_RECORDING) file.form.elements[name]?.toggleAttribute("disabled", Boolean(chosen));
    from.value = to.value = "";
    duration = undefined;
    wave.hidden = true;
    advice.textContent = "Type the seconds to make anew, or a variation for all of it.";
    fill(sound, chosen && player("the recording", chosen));
    showSpan();
    if (!chosen || chosen.size > limits.upload_bytes) return;
    // The server reads more formats than a browser does, so a file without a waveform can still be used.
    const buffer = await decoded(chosen, DRAWN_RATE).catch(() => null);
    if (!buffer || file.files[0] !== chosen) return;
    duration = buffer.duration;
    fill(wave, waveform(peaksOf([buffer.getChannelData(0)])), marked);
    wave.hidden = false;
    advice.textContent = `It lasts ${duration.toFixed(2)} s. Drag over the part to make anew, or type its seconds. A variation alone changes all of it.`;
    showSpan();
  }

  function remove() {
    file.value = "";
    file.focus();
    showFile();
  }

  function showSpan() {
    from.required = to.required = Boolean(from.value || to.value || !vary.value);
    const [start, end] = [from, to].map((input) => (100 * Math.min(Math.max(input.valueAsNumber, 0), duration)) / duration);
    marked.hidden = !(end > start);
    Object.assign(marked.style, { left: `${start}%`, width: `${end - start}%` });
  }

  function startDrag(down) {
    const { left, width } = wave.getBoundingClientRect();
    const secondsAt = ({ clientX }) => Math.floor(100 * duration * Math.min(Math.max((clientX - left) / width, 0), 1)) / 100;
    wave.setPointerCapture(down.pointerId);
    wave.onlostpointercapture = () => (wave.onpointermove = null);
    wave.onpointermove = (move) => {
      if (Math.abs(move.clientX - down.clientX) < MIN_DRAG_PIXELS) return;
      [from.value, to.value] = [down, move].map(secondsAt).sort((one, other) => one - other);
      showSpan();
    };
  }

  return element;
}
