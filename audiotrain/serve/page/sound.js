// Hearing: a response while it arrives, and whole sounds. Only one thing plays at a time.

import { request } from "./api.js";
import { clock, el, message, svg } from "./dom.js";

const WAV_HEADER_BYTES = 44;
// The RIFF chunk that tags a download as generated audio: LIST, INFO and ICMT, with their sizes.
const WAV_TAG = "LIST\x22\0\0\0INFOICMT\x16\0\0\0Made with audiotrain\0\0";
const HEAD_START_SECONDS = 0.05;
const BARS = 120;

let silenceCurrent = () => {};

function takeOver(silence) {
  silenceCurrent();
  silenceCurrent = silence;
}

export function silenceAll() {
  takeOver(() => {});
}

// Plays 16-bit samples end to end as they are added. Make it within a click, or the browser keeps it silent.
export class LivePlayback {
  constructor() {
    this.context = new AudioContext();
    this.endsAt = 0;
    takeOver(() => this.stop());
  }

  add(samples, rate, channels) {
    const frames = samples.length / channels;
    if (!frames || this.context.state === "closed") return;
    const buffer = this.context.createBuffer(channels, frames, rate);
    for (let channel = 0; channel < channels; channel++) {
      buffer.getChannelData(channel).set(Float32Array.from({ length: frames }, (_, n) => samples[n * channels + channel] / 32768));
    }
    const source = new AudioBufferSourceNode(this.context, { buffer });
    source.connect(this.context.destination);
    const start = Math.max(this.endsAt, this.context.currentTime + HEAD_START_SECONDS);
    source.start(start);
    this.endsAt = start + buffer.duration;
    this.ended = new Promise((resolve) => (source.onended = this.release = resolve));
  }

  stop() {
    if (this.context.state !== "closed") this.context.close();
    this.release?.();
  }
}

// Asks for speech or music. `onSamples` gets each stretch as it arrives, and the result is the whole sound.
export async function make(makes, body, { signal, onSamples } = {}) {
  const response = await request(`v1/audio/${makes}`, { method: "POST", body: { ...body, response_format: "wav" }, signal });
  const rate = Number(response.headers.get("X-Sample-Rate"));
  const channels = Number(response.headers.get("X-Channels"));
  const reader = response.body.getReader();
  const parts = [];
  let header = null;
  let waiting = new Uint8Array();
  for (;;) {
    const { value, done } = await reader.read().catch((error) => {
      throw signal?.aborted ? error : new Error("The sound broke off. The server's terminal may say why.");
    });
    if (done) break;
    waiting = joined(waiting, value);
    if (!header && waiting.length < WAV_HEADER_BYTES) continue;
    if (!header) {
      header = waiting.slice(0, WAV_HEADER_BYTES);
      waiting = waiting.slice(WAV_HEADER_BYTES);
    }
    const wholeFrames = waiting.length - (waiting.length % (2 * channels));
    parts.push(new Int16Array(waiting.slice(0, wholeFrames).buffer));
    waiting = waiting.slice(wholeFrames);
    onSamples?.(parts.at(-1), rate, channels);
  }

  const bytes = parts.reduce((sum, part) => sum + part.byteLength, 0);
  const sizes = new DataView(header.buffer); // A stream's header cannot state them.
  sizes.setUint32(4, bytes + WAV_HEADER_BYTES + WAV_TAG.length - 8, true);
  sizes.setUint32(WAV_HEADER_BYTES - 4, bytes, true);
  return {
    blob: new Blob([header, ...parts, WAV_TAG], { type: "audio/wav" }),
    seconds: bytes / 2 / channels / rate,
    peaks: peaksOf(parts, bytes / 2),
    seed: Number(response.headers.get("X-Seed")),
    notes: JSON.parse(response.headers.get("X-Notes")),
  };
}

function joined(first, second) {
  const both = new Uint8Array(first.length + second.length);
  both.set(first);
  both.set(second, first.length);
  return both;
}

function peaksOf(parts, length) {
  const peaks = new Array(BARS).fill(0);
  let position = 0;
  for (const part of parts) {
    for (const sample of part) {
      const bar = Math.floor((position++ * BARS) / length);
      peaks[bar] = Math.max(peaks[bar], Math.abs(sample));
    }
  }
  const highest = Math.max(...peaks, 1);
  return peaks.map((peak) => Math.round((100 * peak) / highest) / 100);
}

export function waveform(peaks) {
  const bars = peaks.map((peak, bar) => `M${2 * bar + 1} ${10 - 9 * peak}v${18 * peak}`);
  const frame = { class: "wave", viewBox: `0 0 ${2 * peaks.length} 20`, preserveAspectRatio: "none", "aria-hidden": "true" };
  return svg("svg", frame, svg("path", { d: bars.join("") }));
}

// `source` is a Blob, or an address that is fetched when it is first played: an <audio> could not send the key.
export function player(title, source) {
  const audio = el("audio", {});
  const toggle = el("button", { type: "button", "aria-label": `Play ${title}`, onclick: playOrPause });
  const place = el("input", { type: "range", min: 0, max: 1, step: 0.02, value: 0, "aria-label": `Place in ${title}`, tabindex: -1 });
  const time = el("span", { class: "quiet" });
  const failure = message();
  const element = el("div", { class: "player" }, toggle, place, time, audio, failure);

  async function playOrPause() {
    if (!audio.paused) return audio.pause();
    failure.show();
    element.setAttribute("aria-busy", "true");
    try {
      if (!audio.src) {
        audio.src = URL.createObjectURL(source instanceof Blob ? source : await (await request(source)).blob());
        place.tabIndex = 0;
      }
      takeOver(() => audio.pause());
      await audio.play();
    } catch (error) {
      if (error.name !== "AbortError") failure.show(error.message, "bad");
    }
    element.removeAttribute("aria-busy");
  }

  function showState() {
    element.classList.toggle("playing", !audio.paused);
    toggle.setAttribute("aria-label", `${audio.paused ? "Play" : "Pause"} ${title}`);
  }

  audio.onplay = audio.onpause = showState;
  audio.ontimeupdate = () => {
    place.value = audio.currentTime / audio.duration;
    time.textContent = clock(audio.currentTime);
  };
  place.oninput = () => {
    if (audio.duration) audio.currentTime = place.value * audio.duration;
  };
  return element;
}
