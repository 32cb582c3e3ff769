// The microphone: its level, and its samples as a WAV file, with none of the browser's processing.

const UNPROCESSED = { echoCancellation: false, noiseSuppression: false, autoGainControl: false, voiceIsolation: false };
const WAV_HEADER_BYTES = 44;
const FLOAT_FORMAT = 3;
const FAILURES = {
  NotAllowedError: "The browser may not use the microphone. Allow it in the address bar or in your system's privacy settings, and try again.",
  NotFoundError: "No microphone was found. Connect one, and try again.",
  NotReadableError: "The microphone cannot be opened. Close other programs that use it, and try again.",
};

// `onFull` is called when a take reaches the server's limits, and `onLost` when the microphone is disconnected.
export async function openMicrophone(limits, { onFull, onLost }) {
  if (!isSecureContext) {
    throw new Error("Browsers allow the microphone only on localhost or over HTTPS. Open this page on the server's machine, or through an SSH tunnel.");
  }
  const stream = await navigator.mediaDevices.getUserMedia({ audio: UNPROCESSED }).catch((error) => {
    throw new Error(FAILURES[error.name] ?? `The microphone cannot be opened: ${error.message}`);
  });
  const [track] = stream.getAudioTracks();
  const settings = track.getSettings();
  const context = new AudioContext({ sampleRate: settings.sampleRate, latencyHint: "playback" });
  await context.audioWorklet.addModule("page/capture.js");
  const capture = new AudioWorkletNode(context, "capture");
  context.createMediaStreamSource(stream).connect(capture).connect(context.destination); // Its output is silence.

  const rate = context.sampleRate;
  const maxFrames = Math.min(limits.take_seconds * rate, Math.floor((limits.take_bytes - WAV_HEADER_BYTES) / 4));
  let blocks = null; // While a take is being made, a list of each block's channels.
  let frames = 0;
  let peak = 0;

  capture.port.onmessage = ({ data: channels }) => {
    for (const channel of channels) {
      peak = channel.reduce((highest, sample) => Math.max(highest, Math.abs(sample)), peak);
    }
    if (!blocks) return;
    if (frames + channels[0].length > maxFrames) return onFull();
    blocks.push(channels);
    frames += channels[0].length;
  };
  track.onended = () => {
    context.close();
    onLost();
  };

  return {
    name: track.label,
    rate,
    isProcessed: Object.keys(UNPROCESSED).some((name) => settings[name]),
    seconds: () => frames / rate,
    // The highest sample since the last call.
    peak() {
      const highest = peak;
      peak = 0;
      return highest;
    },
    start() {
      context.resume();
      blocks = [];
      frames = 0;
    },
    stop() {
      const wav = wavFile(loudestChannel(blocks), frames, rate);
      blocks = null;
      return wav;
    },
  };
}

// A microphone on a stereo interface leaves the other channel empty.
function loudestChannel(blocks) {
  const energies = [0];
  for (const channels of blocks) {
    channels.forEach((samples, channel) => (energies[channel] = samples.reduce((sum, sample) => sum + sample ** 2, energies[channel] ?? 0)));
  }
  const loudest = energies.indexOf(Math.max(...energies));
  return blocks.map((channels) => channels[loudest] ?? channels[0]);
}

function wavFile(blocks, frames, rate) {
  const bytes = 4 * frames;
  const format = [Uint16Array.of(FLOAT_FORMAT, 1), Uint32Array.of(rate, 4 * rate), Uint16Array.of(4, 32)];
  const header = ["RIFF", Uint32Array.of(WAV_HEADER_BYTES - 8 + bytes), "WAVEfmt ", Uint32Array.of(16), ...format, "data", Uint32Array.of(bytes)];
  return new Blob([...header, ...blocks], { type: "audio/wav" });
}
