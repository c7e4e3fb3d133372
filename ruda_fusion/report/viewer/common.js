"use strict";
// What the viewer's scripts share. `data` is the document of document.py, plus `view` from page.py.
// None of it is ever parsed as markup.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const { steps, calls, lines, modules, profile, view } = data;
const hasLines = calls.some((call) => call.line !== null);
const isGpu = profile?.device === "gpu";

// What the address holds after its "#". Only main.js changes it.
const state = { step: null, tab: null, q: "" };

const isGiven = (value) => value !== null && value !== undefined;
const distinct = (values) => [...new Set(values)].filter(isGiven);

function make(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  for (const child of children.flat().filter(isGiven)) element.append(child);
  return element;
}

function shape(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

// A small box in the colours of a style of node.
function swatch(style) {
  const box = shape("rect", { x: 1, y: 1, width: 14, height: 11, rx: 3 });
  return shape("svg", { class: `swatch ${style}`, width: 16, height: 13, "aria-hidden": true }, box);
}
const styleOf = (step) => (step.recorded ? "recorded" : step.kind);

function addressOf(fields) {
  const given = Object.entries(fields).filter(([, value]) => isGiven(value) && value !== "");
  return `#${new URLSearchParams(given)}`;
}

// A link that changes some fields of the state.
function link(changes, ...children) {
  return Object.assign(make("a", "", ...children), { href: addressOf(changes), changes });
}

function scaled(number, units) {
  const rounded = Number(number.toPrecision(3));
  const power = Math.max(0, units.findLastIndex((_, at) => Math.abs(rounded) >= 1000 ** at));
  return `${Number((rounded / 1000 ** power).toPrecision(3))} ${units[power]}`;
}
const inBytes = (count) => scaled(count, ["B", "kB", "MB", "GB"]);
const inSeconds = (seconds) => scaled(seconds * 1e6, ["\u00b5s", "ms", "s"]);
const inPercent = (share) => `${(100 * share).toFixed(1)}%`;
const asFactor = (ratio) => `${ratio.toFixed(ratio < 10 ? 1 : 0)}\u00d7`;
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

const placeOf = (line) => `${lines[line].file.split(/[\\/]/).pop()}:${lines[line].number}`;
// A module's path without the class of the outermost module, unless that is all of it.
const shortPath = (path) => path.replace(/^[^.]*\./, "");
