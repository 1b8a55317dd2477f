// The profile, what the reader has chosen, and what all views share. Names from the model reach
// the page only as text nodes and attribute values, never as markup.
"use strict";

const byId = id => document.getElementById(id);
const profile = JSON.parse(byId("profile").textContent);
const launches = profile.launches;
const sum = (items, valueOf) => items.reduce((total, item) => total + valueOf(item), 0);
const timeOf = items => sum(items, item => item.ms);
const longestFirst = (a, b) => b.ms - a.ms;
const totalMs = timeOf(launches);
const meanFraction = items => sum(items, item => item.fraction * item.ms) / timeOf(items) || 0;
const hasLimits = launches.some(launch => launch.fraction > 0);

launches.forEach((launch, index) => {
  launch.index = index;
  launch.nodes = launch.nodes.map(node => profile.nodes[node]);
  launch.output = launch.operands.find(operand => operand.role === "output")?.shape ?? "";
  launch.searched = [
    launch.label, launch.operators, launch.tactic, launch.symbol, launch.kind,
    ...launch.nodes.map(node => node.name),
    ...launch.operands.map(operand => `${operand.type} ${operand.shape}`),
  ].join(" ").toLowerCase();
});

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return [...groups].map(([name, members]) => ({name, members, ms: timeOf(members)}));
}

// ---- State ----

const state = {
  chosen: null,   // the launch in the side panel
  grouping: launches.some(launch => launch.module) ? "module" : "operator",
  colouring: "operator",
  zoom: null,     // a group of the flame graph
  kind: null,     // an operator
  words: [],      // of the filter
  sort: {column: "Time", sign: -1},
};
const views = [];

// Draws now, and again when one of those keys of the state changes.
function addView(keys, draw) {
  views.push({keys, draw});
  draw();
}

function update(changes) {
  Object.assign(state, changes);
  byId("tip").hidden = true;
  for (const view of views) if (view.keys.some(key => key in changes)) view.draw();
}

const FILTERS = ["zoom", "kind", "words"];
const hasWords = text => state.words.every(word => text.includes(word));
const isShown = launch => hasWords(launch.searched) &&
  (state.kind === null || launch.kind === state.kind) && (!state.zoom || state.zoom.has(launch));

// ---- Numbers ----

const rounded = value => String(Number(value.toPrecision(3)));
const counted = (count, one, many = `${one}s`) =>
  `${count.toLocaleString("en")} ${count === 1 ? one : many}`;
const launchCount = items => counted(items.length, "launch", "launches");
const percent = fraction => `${(100 * fraction).toFixed(1)}%`;
const shareOf = ms => totalMs ? ms / totalMs : 0;
const duration = ms => ms >= 1000 ? `${(ms / 1000).toFixed(2)} s`
  : ms >= 1 ? `${ms.toFixed(2)} ms` : `${(1000 * ms).toFixed(1)} \u00b5s`;

function scaled(value, unit) {
  const power = Math.max(0, Math.min(5, Math.floor(Math.log10(value) / 3)));
  return `${rounded(value / 1000 ** power)} ${["", "k", "M", "G", "T", "P"][power]}${unit}`;
}

// ---- Colours ----

const PALETTE = ["#6ea3f5", "#f2a654", "#5cc6a7", "#c495ee", "#f0849b", "#d4c34f", "#62c4e3", "#a3c56b"];
const GREY = "#a9b2c0";
const kinds = groupBy(launches, launch => launch.kind).sort(longestFirst);
const kindColours = new Map(kinds.map((kind, rank) => [kind.name, PALETTE[rank] ?? GREY]));

// From red through yellow to blue, which those who confuse red with green can tell apart.
function limitColour(fraction) {
  const mix = (from, to, part) => `color-mix(in oklab, ${from}, ${to} ${100 * Math.min(part, 1)}%)`;
  if (!fraction) return GREY;
  return fraction < 0.3 ? mix("#ee6a5b", "#f3d672", fraction / 0.3)
    : mix("#f3d672", "#58a9e8", (fraction - 0.3) / 0.4);
}

const colourOf = launch =>
  state.colouring === "limit" ? limitColour(launch.fraction) : kindColours.get(launch.kind);

// ---- Elements ----

// A function among the attributes listens to the event of that name. False is left out.
function furnish(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value !== false) element.setAttribute(name, value);
  }
  for (const child of children.flat()) if (child) element.append(child);
  return element;
}

const html = (tag, attributes = {}, ...children) =>
  furnish(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  furnish(document.createElementNS(byId("roofline").namespaceURI, tag), attributes, children);

function fill(id, ...children) {
  byId(id).replaceChildren();
  return furnish(byId(id), {}, children);
}

const note = text => html("span", {class: "note"}, text);
const link = (text, click) => html("button", {class: "link", click}, text);
const swatch = colour => html("span", {class: "swatch", style: `background: ${colour}`});
const meter = (fraction, colour) => html("span", {class: "meter"},
  html("span", {style: `width: ${100 * fraction}%; background: ${colour}`}));
const listRow = (...cells) => html("tr", {}, cells.map(cell => html("td", {}, cell)));
const figure = (name, value, remark) => html("div", {},
  html("dt", {}, name), html("dd", {class: "value"}, value), html("dd", {class: "note"}, remark));

// The attributes that give an element a tooltip.
function tip(title, ...lines) {
  const box = byId("tip");
  return {
    pointermove({clientX: x, clientY: y}) {
      fill("tip", html("b", {}, title), lines.map(line => html("div", {}, line))).hidden = false;
      box.style.left = `${Math.max(0, Math.min(x + 12, innerWidth - box.offsetWidth - 20))}px`;
      box.style.top = `${y + box.offsetHeight + 24 > innerHeight ? y - box.offsetHeight - 8 : y + 18}px`;
    },
    pointerleave() { box.hidden = true; },
  };
}

const timeAndShare = ms => `${duration(ms)}, ${percent(shareOf(ms))} of the time`;

// The attributes of a mark that stands for a launch in a chart.
const launchMark = launch => ({
  "data-launch": launch.index,
  click: () => update({chosen: launch}),
  ...tip(launch.label, `${launch.operators}, as ${launch.tactic}`, timeAndShare(launch.ms),
    hasLimits && `${percent(launch.fraction)} of the ${launch.bound} limit`),
});

function markChosen() {
  for (const element of document.querySelectorAll("[data-launch]"))
    element.classList.toggle("chosen", launches[element.dataset.launch] === state.chosen);
}
