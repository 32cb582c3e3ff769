// Hearing: a response while it arrives, and whole sounds. Only one thing plays at a time.

import { request } from "./api.js";
import { clock, el, message, svg } from "./dom.js";
import { LoopingAudio } from "./loop.js";
import { splitText } from "./split.js";

const UNKNOWN_SIZE = 0xffffffff; // In the header of a WAV stream.
// The RIFF chunk that tags a download as generated audio: LIST, INFO and ICMT, with their sizes.
const WAV_TAG = "LIST\x22\0\0\0INFOICMT\x16\0\0\0Made with audiotrain\0\0";
const HEAD_START_SECONDS = 0.05;
const SCHEDULED_SECONDS = 20; // The rest waits as 16-bit samples, since a long text is made far ahead of its playback.
const PAUSE_SECONDS = 0.4; // Between the requests of a long text.
const UNREADABLE = "unreadable_input";
const BARS = 120;

let silenceCurrent = () => {};

function takeOver(silence) {
  silenceCurrent();
  silenceCurrent = silence;
}

export function silenceAll() {
  takeOver(() => {});
}

// Call this before removing `element`. A loop's player would otherwise play on, with no button to pause it.
export function silenceIn(element) {
  if (element.querySelector(".player.playing")) silenceAll();
}

// Plays 16-bit samples end to end as they are added. Make it within a click, or the browser keeps it silent.
export class LivePlayback {
  // `onChange` is called when `isPlaying` may have changed.
  constructor(onChange) {
    this.onChange = onChange;
    this.context = new AudioContext();
    this.waiting = [];
    this.scheduled = 0;
    this.endsAt = 0;
    this.isStopped = false;
    takeOver(() => this.stop());
  }

  get isPlaying() {
    return this.scheduled > 0 && !this.isStopped;
  }

  // A loop plays round until `stop`.
  add(samples, rate, channels, loop) {
    if (samples.length && !this.isStopped) this.waiting.push([samples, rate, channels, loop]);
    this.advance();
  }

  advance() {
    while (this.waiting.length && this.endsAt < this.context.currentTime + SCHEDULED_SECONDS) this.schedule(...this.waiting.shift());
    this.onChange();
  }

  schedule(samples, rate, channels, loop) {
    const frames = samples.length / channels;
    const buffer = this.context.createBuffer(channels, frames, rate);
    for (let channel = 0; channel < channels; channel++) {
      buffer.getChannelData(channel).set(Float32Array.from({ length: frames }, (_, n) => samples[n * channels + channel] / 32768));
    }
    const source = new AudioBufferSourceNode(this.context, { buffer, loop });
    source.connect(this.context.destination);
    const start = Math.max(this.endsAt, this.context.currentTime + HEAD_START_SECONDS);
    source.start(start);
    this.endsAt = start + buffer.duration;
    this.scheduled++;
    source.onended = () => {
      this.scheduled--;
      this.advance();
    };
  }

  stop() {
    if (this.isStopped) return;
    this.isStopped = true;
    this.waiting = [];
    this.context.close();
    this.onChange();
  }
}

// Speech or music, as it arrives. After a stop or a failure, it holds the part that was made.
export class Sound {
  parts = [];
  length = 0; // In samples, of all channels.
  notes = [];

  // `onSamples` gets each stretch as it arrives.
  constructor(onSamples = () => {}) {
    this.onSamples = onSamples;
  }

  get seconds() {
    return this.length && this.length / this.channels / this.rate;
  }

  // A text over the server's limit is spoken in several requests with one seed.
  async make(makes, body, limits, signal) {
    this.seed = body.seed;
    const inputs = splitText(body.input ?? "", makes, limits.characters);
    let unreadable;
    for (const input of inputs) {
      const part = { ...body, input, seed: this.seed, response_format: "wav" };
      const response = await request(`v1/audio/${makes}`, { method: "POST", body: part, signal }).catch((error) => {
        if (error.code !== UNREADABLE) throw error;
        unreadable = error; // A passage in another script must not cost the rest of the text.
      });
      if (!response) continue;
      if (this.length) this.add(new Int16Array(Math.round(PAUSE_SECONDS * this.rate) * this.channels));
      await this.receive(response, signal);
    }
    if (unreadable && !this.length) throw unreadable;
    if (unreadable) this.notes.push(`a part of the text is left out. ${unreadable.message}`);
  }

  async receive({ headers, body }, signal) {
    this.rate = Number(headers.get("X-Sample-Rate"));
    this.channels = Number(headers.get("X-Channels"));
    this.seed = Number(headers.get("X-Seed"));
    this.notes = [...new Set([...this.notes, ...JSON.parse(headers.get("X-Notes"))])];
    const reader = body.getReader();
    const read = async () => {
      const { value } = await reader.read().catch((error) => {
        throw signal?.aborted ? error : new Error("The sound broke off. The server's terminal may say why.");
      });
      return value;
    };
    let waiting = new Uint8Array();
    let layout;
    for (let bytes; !(layout = wavLayout(waiting)); waiting = joined(waiting, bytes)) {
      if (!(bytes = await read())) return;
    }
    const { start, size, sampleBytes } = layout;

    // A sound of an exact length comes as a finished file, with its tags, and is downloaded as it came.
    if (size !== UNKNOWN_SIZE) {
      const parts = [waiting];
      for (let bytes; (bytes = await read()); ) parts.push(bytes);
      this.file = new Blob(parts, { type: "audio/wav" });
      const view = new DataView(await this.file.arrayBuffer(), start);
      this.add(new Int16Array(size / sampleBytes).map((_, n) => view.getInt16((n + 1) * sampleBytes - 2, true)));
      return;
    }

    this.header = waiting.slice(0, start);
    waiting = waiting.slice(start);
    for (;;) {
      const wholeFrames = waiting.length - (waiting.length % (2 * this.channels));
      this.add(new Int16Array(waiting.slice(0, wholeFrames).buffer));
      const bytes = await read();
      if (!bytes) return;
      waiting = joined(waiting.slice(wholeFrames), bytes);
    }
  }

  add(samples) {
    this.parts.push(samples);
    this.length += samples.length;
    this.onSamples(samples, this.rate, this.channels);
  }

  blob() {
    if (this.file) return this.file;
    const bytes = 2 * this.length;
    const sizes = new DataView(this.header.buffer); // A stream's header cannot state them.
    sizes.setUint32(4, bytes + this.header.length + WAV_TAG.length - 8, true);
    sizes.setUint32(this.header.length - 4, bytes, true);
    return new Blob([this.header, ...this.parts, WAV_TAG], { type: "audio/wav" });
  }
}

// Where a WAV file's samples begin, and their size in all and each, in bytes. Undefined until the whole header is there.
function wavLayout(bytes) {
  const view = new DataView(bytes.buffer);
  for (let chunk = 12; chunk + 8 <= bytes.length; chunk += 8 + view.getUint32(chunk + 4, true)) {
    if (String.fromCharCode(...bytes.subarray(chunk, chunk + 4)) !== "data") continue;
    return { start: chunk + 8, size: view.getUint32(chunk + 4, true), sampleBytes: view.getUint16(34, true) / 8 };
  }
}

// The heights of a waveform's bars, from 0 to 1. `parts` are arrays of samples, in order.
export function peaksOf(parts) {
  const length = parts.reduce((sum, part) => sum + part.length, 0);
  const peaks = new Array(BARS).fill(0);
  let position = 0;
  for (const part of parts) {
    for (const sample of part) {
      const bar = Math.floor((position++ * BARS) / length);
      peaks[bar] = Math.max(peaks[bar], Math.abs(sample));
    }
  }
  const highest = Math.max(...peaks) || 1;
  return peaks.map((peak) => Math.round((100 * peak) / highest) / 100);
}

function joined(first, second) {
  const both = new Uint8Array(first.length + second.length);
  both.set(first);
  both.set(second, first.length);
  return both;
}

export function waveform(peaks) {
  const bars = peaks.map((peak, bar) => `M${2 * bar + 1} ${10 - 9 * peak}v${18 * peak}`);
  const frame = { class: "wave", viewBox: `0 0 ${2 * peaks.length} 20`, preserveAspectRatio: "none", "aria-hidden": "true" };
  return svg("svg", frame, svg("path", { d: bars.join("") }));
}

// `source` is a Blob, or an address that is fetched when it is first played: an <audio> could not send the key.
// `loopRate` is the sample rate of a loop, which plays round until it is paused.
export function player(title, source, loopRate) {
  const audio = loopRate ? new LoopingAudio(loopRate) : el("audio", {});
  const toggle = el("button", { type: "button", "aria-label": `Play ${title}`, onclick: playOrPause });
  const place = el("input", { type: "range", min: 0, max: 1, step: 0.02, value: 0, "aria-label": `Place in ${title}`, tabindex: -1 });
  const time = el("span", { class: "quiet" });
  const failure = message();
  const element = el("div", { class: "player" }, toggle, place, time, !loopRate && audio, failure);

  async function playOrPause() {
    if (!audio.paused) return audio.pause();
    if (element.ariaBusy) return;
    failure.show();
    element.setAttribute("aria-busy", "true");
    let isWanted = true; // Until another sound or another view is chosen, which may be before this one has loaded.
    takeOver(() => {
      isWanted = false;
      audio.pause();
    });
    try {
      if (loopRate) await audio.load(source);
      else audio.src ||= URL.createObjectURL(source instanceof Blob ? source : await (await request(source)).blob());
      place.tabIndex = 0;
      if (isWanted) await audio.play();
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
