// Asking the server. Addresses are relative, so the page also works behind a proxy's prefix.

const KEY = "audiotrain-key";

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export function useKey(key) {
  sessionStorage.setItem(KEY, key);
}

export function hasKey() {
  return sessionStorage.getItem(KEY) !== null;
}

export function path(...parts) {
  return parts.map(encodeURIComponent).join("/");
}

export async function request(address, { method = "GET", body, signal } = {}) {
  const isSound = body instanceof Blob;
  const headers = { "Content-Type": isSound ? "audio/wav" : "application/json" };
  if (hasKey()) {
    headers.Authorization = `Bearer ${sessionStorage.getItem(KEY)}`;
  }
  let response;
  try {
    response = await fetch(address, { method, headers, signal, body: isSound ? body : JSON.stringify(body) });
  } catch (error) {
    throw signal?.aborted ? error : new Refusal("The server does not answer. Is it still running?", 0);
  }
  if (!response.ok) {
    const answer = await response.json().catch(() => null);
    throw new Refusal(answer?.error?.message ?? `The server answered ${response.status}.`, response.status);
  }
  return response;
}

export async function json(address, options) {
  return (await request(address, options)).json();
}

export async function models() {
  return (await json("v1/models")).data;
}
