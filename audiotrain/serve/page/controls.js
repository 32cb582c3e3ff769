// The controls that one model has. Each is named for its field in a request.

import { choose, el, field, fill, number, select, setOptions } from "./dom.js";
import { recordingField } from "./span.js";

const NUMBERS = ["speed", "pitch", "duration", "seed", "bpm", "bars", "vary"];
const METERS = ["4/4", "3/4", "2/4", "5/4", "6/8", "7/8", "9/8", "12/8"];
export const UPLOADS = ["melody", "recording"];
const LABEL = "label:";

function controlsFor(model, limits) {
  const has = (control) => model.controls.includes(control);
  const steps = model.checkpoints.toReversed().map((step) => [step, `Step ${number(step)}`]);
  return [
    steps.length > 0 && field("Checkpoint", select([["", `${number(model.step)} (default)`], ...steps], { name: "step" })),
    model.voices.length > 1 && field("Voice", select(model.voices, { name: "voice" })),
    ...Object.entries(model.labels).map(([name, values]) => field(capitalised(name), select([["", "Any"], ...values], { name: LABEL + name }))),
    has("speed") && slider("Speed", { name: "speed", min: 0.5, max: 2, step: 0.05, value: 1 }, "×"),
    has("pitch") && slider("Pitch", { name: "pitch", min: -12, max: 12, step: 1, value: 0 }, " st"),
    has("bpm") && field("Tempo", el("input", { name: "bpm", type: "number", min: 30, max: 300, step: "any", placeholder: "BPM" })),
    has("meter") && field("Meter", select([["", "Default"], ...METERS], { name: "meter" })),
    has("bars") && field("Bars", el("input", { name: "bars", type: "number", min: 1, step: 1, oninput: clears("duration") })),
    model.makes === "music" && lengthField(model, limits),
    field("Seed", el("input", { name: "seed", type: "number", min: 0, step: 1, placeholder: "Random" })),
    has("loop") && el("label", { class: "check" }, el("input", { name: "loop", type: "checkbox" }), "Loop"),
    has("chords") && wide(field("Chords", el("input", { name: "chords", placeholder: "Am F C G", autocapitalize: "off", spellcheck: "false" }))),
    has("description") && wide(field("Description", el("input", { name: "instructions", placeholder: model.default_caption }))),
    has("melody") && wide(field("Melody", el("input", { name: "melody", type: "file", accept: "audio/*,video/*" }))),
    has("recording") && recordingField(limits),
  ].filter(Boolean);
}

// Shows the model's controls in `container`. One that is there already keeps its value, and gets the new options.
export function showControls(container, model, limits) {
  const shown = [...container.children];
  const fields = controlsFor(model, limits).map((fresh) => {
    const { name, offered, max } = fresh.control;
    const existing = shown.find(({ control }) => control.name === name);
    if (existing && offered) setOptions(existing.control, offered);
    if (existing && max) existing.control.max = max;
    return existing ?? fresh;
  });
  if (fields.length === shown.length && fields.every((one, index) => one === shown[index])) return;
  const focused = document.activeElement;
  fill(container, fields);
  focused.focus({ preventScroll: true });
}

// What the form asks for. A run's model is named with its step, so that a result can be made again after more training.
export async function requestFrom(form, model, limits) {
  const { step, loop, from, to, ...values } = Object.fromEntries(new FormData(form));
  const body = { model: step === undefined ? model.id : `${model.id}@${step || model.step}` };
  for (const [name, value] of Object.entries(values)) {
    if (value === "") continue;
    if (UPLOADS.includes(name)) {
      if (value.size > limits.upload_bytes) {
        throw new Error(`${value.name} is over the limit of ${limits.upload_bytes / 1e6} MB. Choose a shorter recording, a FLAC or an MP3.`);
      }
      if (value.name) body[name] = await inBase64(value);
    } else if (name.startsWith(LABEL)) {
      body.labels = { ...body.labels, [name.slice(LABEL.length)]: value };
    } else {
      body[name] = NUMBERS.includes(name) ? Number(value) : value;
    }
  }
  if (loop) body.loop = true;
  if (from) body.inpaint = [Number(from), Number(to)];
  return body;
}

// Sets the form's controls to a request's values. Returns those that it could not set, in words.
export function putBack(form, { model, labels = {}, inpaint, ...rest }, step) {
  const labelValues = Object.entries(labels).map(([name, value]) => [LABEL + name, value]);
  const span = inpaint && form.elements.from ? [["from", inpaint[0]], ["to", inpaint[1]]] : [];
  const lost = [];
  for (const [name, value] of [...Object.entries(rest), ...labelValues, ...span, ...(step ? [["step", step]] : [])]) {
    const control = form.elements[name];
    if (UPLOADS.includes(name)) {
      if (control && value) setFile(control, Uint8Array.from(atob(value), (byte) => byte.charCodeAt(0)), `The result's ${name}`);
      else lost.push(`its ${name}`);
    } else if (!control) {
      lost.push(`its ${name.replace(LABEL, "")} (${value})`);
    } else if (control.offered) {
      choose(control, value);
    } else if (control.type === "checkbox") {
      control.checked = value;
    } else {
      control.value = value;
      control.dispatchEvent(new Event("input"));
    }
  }
  return lost;
}

export function inWords(body) {
  const parts = [
    body.model.replace(/@(\d+)$/, ", step $1"),
    body.voice,
    ...Object.values(body.labels ?? {}),
    body.speed && body.speed !== 1 && `${body.speed}×`,
    body.pitch && `${body.pitch} semitones`,
    body.instructions,
    body.bpm && `${body.bpm} bpm`,
    body.meter,
    body.bars && `${body.bars} ${body.bars === 1 ? "bar" : "bars"}`,
    body.loop && "loop",
    body.chords,
    body.inpaint && `in-painted from ${body.inpaint[0]} to ${body.inpaint[1]} s`,
    "vary" in body && `varied by ${body.vary}`,
    "melody" in body && "with a melody",
    `seed ${body.seed}`,
  ];
  return parts.filter(Boolean).join(" · ");
}

function slider(title, attributes, unit) {
  const input = el("input", { type: "range", ...attributes });
  const label = field(title, input);
  input.oninput = () => (label.firstChild.textContent = `${title}: ${input.value}${unit}`);
  input.oninput();
  return label;
}

function lengthField(model, limits) {
  const usual = Math.min(model.window, limits.seconds);
  const placeholder = model.controls.includes("melody") ? "The melody's" : String(Number(usual.toFixed(1)));
  return field("Seconds", el("input", { name: "duration", type: "number", min: 0.1, max: limits.seconds, step: "any", placeholder, oninput: clears("bars") }));
}

// Bars and seconds both set the length, so typing one empties the other.
function clears(name) {
  return ({ target }) => target.form.elements[name] && (target.form.elements[name].value = "");
}

function wide(element) {
  element.classList.add("wide");
  return element;
}

function capitalised(name) {
  return name[0].toUpperCase() + name.slice(1);
}

export function inBase64(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.split(",")[1] ?? "");
    reader.onerror = () => reject(new Error(`${file.name} cannot be read. Choose it again.`));
    reader.readAsDataURL(file);
  });
}

export function setFile(input, content, name) {
  const transfer = new DataTransfer();
  transfer.items.add(new File([content], name));
  input.files = transfer.files;
  input.dispatchEvent(new Event("input"));
}
