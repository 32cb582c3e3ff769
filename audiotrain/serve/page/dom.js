// Building elements. Every string becomes a text node, so nothing that a user wrote is ever read as markup.

const SVG = "http://www.w3.org/2000/svg";

export function el(tag, attributes, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes, ...children) {
  return filled(document.createElementNS(SVG, tag), attributes, children);
}

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) {
      element.addEventListener(name.slice(2), value);
    } else if (value !== false && value != null) {
      element.setAttribute(name, value === true ? "" : value);
    }
  }
  fill(element, ...children);
  return element;
}

// As replaceChildren, but lists are flattened and absent children left out.
export function fill(element, ...children) {
  element.replaceChildren(...children.flat().filter(Boolean));
}

export function field(title, control) {
  control.setAttribute("aria-label", title);
  return el("label", {}, el("span", {}, title), control);
}

// `options` are values, or pairs of a value and its title.
export function select(options, attributes = {}) {
  const pairs = options.map((option) => (Array.isArray(option) ? option : [option, option]));
  return el("select", attributes, pairs.map(([value, title]) => el("option", { value }, title)));
}

export function button(title, onclick, attributes = {}) {
  return el("button", { type: "button", onclick, ...attributes }, title);
}

export function empty(title, ...advice) {
  return el("div", { class: "empty" }, el("strong", {}, title), ...advice);
}

export function command(words) {
  return el("code", {}, `python -m audiotrain ${words}`);
}

// A line that is hidden while it is empty, and read out when it changes.
export function message() {
  const element = el("p", { class: "message", role: "status" });
  element.show = (text = "", kind = "") => {
    element.className = `message ${kind}`;
    element.textContent = text;
  };
  return element;
}

export function number(value) {
  return value.toLocaleString("en");
}

export function clock(seconds) {
  return `${Math.floor(seconds / 60)}:${(seconds % 60).toFixed(1).padStart(4, "0")}`;
}
