// The controls that one model has. Each is named for its field in a request.

import { el, field, number, select } from "./dom.js";

const NUMBERS = ["speed", "pitch", "duration", "seed"];
const LABEL = "label:";

export function controlsFor(model, limits) {
  const has = (control) => model.controls.includes(control);
  const steps = [...new Set([model.step, ...model.checkpoints.toReversed()])];
  return [
    model.checkpoints.length > 0 && field("Checkpoint", select(steps.map((step) => [step, `Step ${number(step)}`]), { name: "step" })),
    model.voices.length > 1 && field("Voice", select(model.voices, { name: "voice" })),
    ...Object.entries(model.labels).map(([name, values]) => field(capitalised(name), select([["", "Any"], ...values], { name: LABEL + name }))),
    has("speed") && slider("Speed", { name: "speed", min: 0.5, max: 2, step: 0.05, value: 1 }, "×"),
    has("pitch") && slider("Pitch", { name: "pitch", min: -12, max: 12, step: 1, value: 0 }, " st"),
    model.makes === "music" && lengthField(model, limits),
    field("Seed", el("input", { name: "seed", type: "number", min: 0, step: 1, placeholder: "Random" })),
    has("description") && wide(field("Description", el("input", { name: "instructions", placeholder: model.default_caption }))),
    has("melody") && wide(field("Melody", el("input", { name: "melody", type: "file", accept: "audio/*,video/*" }))),
  ];
}

// What the form asks for. A run's model is named with its step, so that a result can be made again after more training.
export async function requestFrom(form, limits) {
  const { model, step, melody, ...values } = Object.fromEntries(new FormData(form));
  const body = { model: step ? `${model}@${step}` : model };
  for (const [name, value] of Object.entries(values)) {
    if (value === "") continue;
    if (name.startsWith(LABEL)) {
      body.labels = { ...body.labels, [name.slice(LABEL.length)]: value };
    } else {
      body[name] = NUMBERS.includes(name) ? Number(value) : value;
    }
  }
  if (melody?.size > limits.melody_bytes) {
    throw new Error(`${melody.name} is over the limit of ${limits.melody_bytes / 1e6} MB. Choose a shorter recording, or an MP3.`);
  }
  if (melody?.name) body.melody = await inBase64(melody);
  return body;
}

export function putBack(form, body) {
  const labels = Object.entries(body.labels ?? {}).map(([name, value]) => [LABEL + name, value]);
  const values = { ...body, ...Object.fromEntries(labels), step: body.model.match(/@(\d+)$/)?.[1] };
  for (const control of form.elements) {
    if (control.name in values && !["model", "melody"].includes(control.name)) {
      control.value = values[control.name];
      control.dispatchEvent(new Event("input"));
    }
  }
}

export function inWords(body) {
  const parts = [
    body.model.replace(/@(\d+)$/, ", step $1"),
    body.voice,
    ...Object.values(body.labels ?? {}),
    body.speed && body.speed !== 1 && `${body.speed}×`,
    body.pitch && `${body.pitch} semitones`,
    body.instructions,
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
  return field("Seconds", el("input", { name: "duration", type: "number", min: 0.1, max: limits.seconds, step: "any", placeholder }));
}

function wide(element) {
  element.classList.add("wide");
  return element;
}

function capitalised(name) {
  return name[0].toUpperCase() + name.slice(1);
}

function inBase64(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.split(",")[1] ?? "");
    reader.onerror = () => reject(new Error(`${file.name} cannot be read. Choose it again.`));
    reader.readAsDataURL(file);
  });
}
