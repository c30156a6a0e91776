"use strict";
// What every view uses. Users' text only ever enters the page as text nodes and attribute values.

const DATA = JSON.parse(document.getElementById("data").textContent);
const TABLES = Object.fromEntries(
  Object.entries(DATA.tables).map(([name, { columns, data }]) => [
    name,
    data.map((row) => Object.fromEntries(columns.map((column, at) => [column, row[at]]))),
  ]),
);
// By section: a function that shows what a finding is about.
const SHOW = {};

function make(tag, properties = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(properties)) {
    if (name.startsWith("on")) element[name] = value;
    else if (name === "style") Object.assign(element.style, value);
    else element.setAttribute(name, value);
  }
  element.append(...children.flat().filter((child) => child !== null));
  return element;
}

const part = (section, kind) => document.querySelector(`#${section} .${kind}`);
const distinct = (rows, column) => [...new Set(rows.map((row) => row[column]))];
const matching = (rows, wanted) =>
  rows.filter((row) => Object.entries(wanted).every(([column, value]) => String(row[column]) === String(value)));
const clamp = (value, count) => Math.max(0, Math.min(count - 1, value));
const percent = (share, digits = 1) => `${(100 * share).toFixed(digits)}%`;

function number(value) {
  if (value === null) return "";
  return value !== 0 && Math.abs(value) < 0.001 ? value.toExponential(1) : String(Number(value.toPrecision(value < 0.1 && value > -0.1 ? 2 : 3)));
}

// An empty token is the rest of a character that the one before it began.
const spelt = (token) => (token === "" ? "…" : token.replace(/\r?\n/g, "↵").replace(/\t/g, "⇥").replace(/^ +$/, (spaces) => "·".repeat(spaces.length)));

function chooser(section, label, values, changed, names = values) {
  const options = values.map((value, at) => make("option", { value }, String(names[at])));
  const select = make("select", { onchange: () => changed() }, options);
  if (values.length > 1) part(section, "controls").append(make("label", {}, `${label} `, select));
  return select;
}

function choose(select, value) {
  if ([...select.options].some((option) => option.value === String(value))) select.value = value;
}

const inputName = (input) => (input.name ? `${input.dataset}: ${input.picture ? input.name.slice(-70) : input.name.slice(0, 70)}` : input.dataset);
const shade = (share) => DATA.scale[clamp(Math.round(255 * share), 256)];
const shaded = (share) => ({ background: `rgb(${shade(share)})`, color: share > 0.55 ? "#000" : "#fff" });

// A canvas with one pixel for each of the bytes.
function painted(bytes, rows, columns) {
  const canvas = make("canvas", { width: columns, height: rows });
  const image = new ImageData(columns, rows);
  const pixels = image.data.fill(255);
  for (let at = 0; at < rows * columns; at++) {
    const colour = DATA.scale[bytes[at]];
    for (let channel = 0; channel < 3; channel++) pixels[4 * at + channel] = colour[channel];
  }
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

function legend(low, high, remark = "") {
  const ramp = painted(Array.from({ length: 256 }, (_, at) => at), 1, 256);
  return make("div", { class: "legend" }, number(low), ramp, `${number(high)} ${remark}`);
}

const ARROWS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

function onArrows(element, move) {
  element.addEventListener("keydown", (event) => {
    if (!(event.key in ARROWS)) return;
    event.preventDefault();
    move(...ARROWS[event.key], event.target);
  });
  return element;
}

// A table that the keyboard enters once, and then crosses with the arrows.
function grid(corner, rows, columns, heading, cell) {
  const top = make("tr", {}, make("th", {}, corner), columns.map((column) => make("th", { scope: "col" }, String(column))));
  const lines = rows.map((row) =>
    make("tr", {}, make("th", { scope: "row" }, heading(row)), columns.map((column) => make("td", {}, cell(row, column)))),
  );
  const table = make("table", { class: "grid" }, top, lines);
  table.querySelectorAll("button").forEach((button, at) => (button.tabIndex = at ? -1 : 0));
  return onArrows(table, (down, across, target) => {
    let [row, column] = [target.closest("tr").rowIndex, target.closest("td, th").cellIndex];
    for (let next; (next = table.rows[(row += down)]?.cells[(column += across)]); ) {
      const button = next.querySelector("button");
      if (button) {
        [target.tabIndex, button.tabIndex] = [-1, 0];
        return button.focus();
      }
    }
  });
}

function listing(titles, rows) {
  const top = make("tr", {}, titles.map((title) => make("th", {}, title)));
  return make("table", {}, top, rows.map((cells) => make("tr", {}, cells.map((cell) => make("td", {}, cell)))));
}
