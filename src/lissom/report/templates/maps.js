// The maps of single inputs. A byte is 255 times the square root of a weight.

const ROW_HEIGHT = 16;
const bytesOf = (text) => Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
const weightOf = (byte) => (byte / 255) ** 2;
const ROOTED = "(square-root scale)";

async function inflated(text) {
  const stream = new Blob([bytesOf(text)]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

async function loaded(input) {
  if (input.picture && !input.image) {
    const image = make("img", { src: input.picture });
    await new Promise((done) => (image.onload = done));
    input.image = image;
  }
}

function overlay(canvas, image, bytes, [rows, columns]) {
  const context = canvas.getContext("2d");
  context.globalAlpha = 1;
  context.drawImage(image, 0, 0, canvas.width, canvas.height);
  Object.assign(context, { globalAlpha: 0.68, imageSmoothingEnabled: false });
  context.drawImage(painted(bytes, rows, columns), 0, 0, canvas.width, canvas.height);
  Object.assign(context, { globalAlpha: 1, imageSmoothingEnabled: true });
  return canvas;
}

const canvasFor = (image, width) => make("canvas", { width, height: Math.round((width * image.height) / image.width) });

function thumbnail(input, { overview }, width) {
  const bytes = bytesOf(overview.bytes);
  if (input.image) return overlay(canvasFor(input.image, width), input.image, bytes, overview.shape);
  return Object.assign(painted(bytes, ...overview.shape), { className: "matrix" });
}

// Draws the quadrants with their weights, and the centre of mass. Returns the total weight.
function annotate(canvas, weights, [rows, columns]) {
  const [context, { width, height }, quadrants] = [canvas.getContext("2d"), canvas, [0, 0, 0, 0]];
  let [total, x, y] = [0, 0, 0];
  weights.forEach((weight, at) => {
    const [row, column] = [Math.floor(at / columns), at % columns];
    const [top, left] = [rows / 2 - row, columns / 2 - column].map((side) => Math.max(0, Math.min(1, side)));
    [top * left, top * (1 - left), (1 - top) * left, (1 - top) * (1 - left)].forEach((share, which) => (quadrants[which] += share * weight));
    [total, x, y] = [total + weight, x + (weight * (column + 0.5)) / columns, y + (weight * (row + 0.5)) / rows];
  });
  Object.assign(context, { fillStyle: "#ffffff99", strokeStyle: "#000", lineWidth: 3, font: "bold 15px system-ui", textAlign: "center" });
  context.fillRect(width / 2, 0, 1, height);
  context.fillRect(0, height / 2, width, 1);
  context.fillStyle = "#fff";
  quadrants.forEach((mass, which) => {
    const label = [percent(mass, 0), which % 2 ? width - 26 : 26, which > 1 ? height - 10 : 20];
    context.strokeText(...label);
    context.fillText(...label);
  });
  if (total) {
    context.beginPath();
    context.arc((width * x) / total, (height * y) / total, 6, 0, 2 * Math.PI);
    context.stroke();
    context.fill();
  }
  return total;
}

async function imageView(input, layer, map) {
  const { shape, top, bytes } = map.overview;
  const [rows, columns] = shape;
  const weights = map.weights && (await inflated(map.weights));
  const canvas = canvasFor(input.image, 448);
  const [readout, scale] = [make("p", { class: "readout", "aria-live": "polite" }), make("div")];
  const usual = !weights ? "The output" : DATA.classToken ? "The class token" : "The mean patch";
  let query = null;

  function ofPatch() {
    const window = layer.places.findIndex((places) => places.includes(query));
    const places = layer.places[window];
    const prefix = layer.keys - places.length;
    const start = (window * layer.keys + prefix + places.indexOf(query)) * layer.keys + prefix;
    const values = new Float32Array(rows * columns);
    places.forEach((place, key) => (values[place] = weightOf(weights[start + key])));
    return values;
  }

  function draw(chosen) {
    query = chosen;
    const values = query === null ? Float32Array.from(bytesOf(bytes), (byte) => top * weightOf(byte)) : ofPatch();
    const most = values.reduce((a, b) => Math.max(a, b), 1e-9);
    overlay(canvas, input.image, Uint8Array.from(values, (value) => 255 * Math.sqrt(value / most)), shape);
    const total = annotate(canvas, values, shape);
    const [row, column] = [Math.floor(query / columns), query % columns];
    if (query !== null) {
      const [wide, high] = [canvas.width / columns, canvas.height / rows];
      Object.assign(canvas.getContext("2d"), { strokeStyle: "#ff7b2e" }).strokeRect(column * wide, row * high, wide, high);
    }
    const asker = query === null ? usual : `The patch in row ${row}, column ${column}`;
    readout.textContent = `${asker} gives ${percent(total, 0)} of its weight to the patches shown. The dot is their centre of mass.`;
    scale.replaceChildren(legend(0, most, ROOTED));
  }

  canvas.className = "large";
  draw(null);
  if (!weights) return [canvas, scale, readout];
  Object.assign(canvas, { tabIndex: 0, ariaLabel: "Choose the query patch, by a click or the arrow keys" });
  const at = (row, column) => clamp(row, rows) * columns + clamp(column, columns);
  canvas.onclick = (event) =>
    draw(at(Math.floor((event.offsetY / canvas.clientHeight) * rows), Math.floor((event.offsetX / canvas.clientWidth) * columns)));
  onArrows(canvas, (down, across) => draw(at(Math.floor(query / columns) + down, (query % columns) + across)));
  const reset = make("button", { class: "link", onclick: () => draw(null) }, `Back to ${usual.toLowerCase()}`);
  return [canvas, scale, readout, make("p", {}, "Click a patch to make it the query. ", reset)];
}

async function textView({ tokens }, _, map) {
  const [weights, count] = [await inflated(map.weights), tokens.length];
  const weight = (query, key) => weightOf(weights[query * count + key]);
  const [queries, keys] = [0, 1].map(() => make("div", { class: "column" }, tokens.map((token) => make("div", {}, spelt(token)))));
  const canvas = make("canvas", { width: 110, height: count * ROW_HEIGHT });
  const lines = make("div", { class: "lines", tabindex: 0, "aria-label": "Queries and keys; the arrow keys choose a query" }, queries, canvas, keys);
  const matrix = Object.assign(painted(weights, count, count), { className: "matrix large" });
  const readout = make("p", { class: "readout", "aria-live": "polite" });
  const named = (at) => `${at} “${spelt(tokens[at])}”`;
  let current = null;

  function draw(chosen, key = null) {
    const context = canvas.getContext("2d");
    current = chosen;
    context.clearRect(0, 0, canvas.width, canvas.height);
    Object.assign(context, { strokeStyle: "#0072b2", lineWidth: 2 });
    const faintest = chosen === null ? Math.min(0.3, count / 1500) : 0;
    for (const query of chosen === null ? tokens.keys() : [chosen]) {
      for (let to = 0; to < count; to++) {
        if (weight(query, to) <= faintest) continue;
        context.globalAlpha = weight(query, to);
        context.beginPath();
        context.moveTo(0, (query + 0.5) * ROW_HEIGHT);
        context.lineTo(canvas.width, (to + 0.5) * ROW_HEIGHT);
        context.stroke();
      }
    }
    for (const at of tokens.keys()) {
      queries.children[at].style.background = at === chosen ? "#f9dfa0" : "";
      keys.children[at].style.background = chosen === null ? "" : `rgb(86 180 233 / ${Math.sqrt(weight(chosen, at))})`;
    }
    if (chosen === null) return (readout.textContent = "Queries are on the left, and are the matrix's rows. Point at one.");
    key ??= [...tokens.keys()].reduce((best, at) => (weight(chosen, at) > weight(chosen, best) ? at : best));
    readout.textContent = `Token ${named(chosen)} gives ${percent(weight(chosen, key))} to token ${named(key)}.`;
  }

  [...queries.children].forEach((row, at) => (row.onmouseenter = () => draw(at)));
  lines.onmouseleave = matrix.onmouseleave = () => draw(null);
  matrix.onmousemove = (event) =>
    draw(...[event.offsetY, event.offsetX].map((offset) => clamp(Math.floor((offset / matrix.clientWidth) * count), count)));
  onArrows(lines, (down, across) => {
    draw(clamp(current === null ? 0 : current + down + across, count));
    queries.children[current].scrollIntoView({ block: "nearest" });
  });
  draw(null);
  return [readout, make("div", { class: "beside" }, lines, make("div", {}, matrix, legend(0, 1, ROOTED)))];
}

function startMaps() {
  const panel = part("maps", "panel");
  const inputs = chooser("maps", "Input", [...DATA.inputs.keys()], () => open(...current), DATA.inputs.map(inputName));
  const mapName = (head) => (head === "mean" ? "mean of the heads" : `head ${head}`);
  let [current, drawn, latest] = [[], null, 0];

  const button = (input, layer, head, width) =>
    make(
      "button",
      { class: "cell", "aria-label": `Layer ${layer}, ${mapName(head)}`, "data-place": `${layer} ${head}`, onclick: () => reveal(layer, head) },
      thumbnail(input, input.layers[layer].maps[head], width),
    );

  function drawGrid(input) {
    const heads = [...new Set(Object.values(input.layers).flatMap((layer) => Object.keys(layer.maps)))];
    const table = grid(
      "Head",
      Object.keys(input.layers),
      heads.filter((head) => head !== "mean").sort((a, b) => a - b),
      (layer) => make("button", { class: "link", onclick: () => reveal(layer) }, `Layer ${layer}`),
      (layer, head) => (head in input.layers[layer].maps ? button(input, layer, head, 104) : null),
    );
    part("maps", "overview").replaceChildren(table);
    drawn = input;
  }

  async function contents(input, layer, head) {
    const view = input.picture ? imageView : textView;
    if (layer === "rollout") {
      const about = "Each layer's mean head, averaged with the residual stream, and multiplied through all the layers.";
      return [make("h3", {}, "Rollout"), make("p", {}, about), ...(await view(input, null, input.rollout))];
    }
    const own = input.layers[layer];
    if (head === undefined) {
      const figures = Object.keys(own.maps).map((one) => make("figure", {}, button(input, layer, one, 264), make("figcaption", {}, mapName(one))));
      return [make("h3", {}, `Layer ${layer}`), make("div", { class: "pictures side" }, figures)];
    }
    const cut = DATA.kept < own.keys ? make("p", {}, `Only each query's ${DATA.kept} strongest weights are kept here.`) : "";
    const title = make("h3", {}, `Layer ${layer}, ${mapName(head)}`);
    return [title, ...(await view(input, own, own.maps[head])), cut, ...aboutHead(input.dataset, layer, head)];
  }

  async function open(layer, head) {
    const [input, turn] = [DATA.inputs[inputs.value], ++latest];
    current = [layer, head];
    await loaded(input);
    const parts = await contents(input, layer, head);
    if (turn !== latest) return;
    if (drawn !== input) drawGrid(input);
    panel.replaceChildren(...parts);
    for (const cell of part("maps", "overview").querySelectorAll(".cell")) cell.ariaPressed = cell.dataset.place === `${layer} ${head}`;
  }

  const reveal = (layer, head) => open(layer, head).then(() => panel.firstChild.scrollIntoView({ block: "nearest" }));
  const has = ({ layer, head }) => DATA.inputs[0].layers[layer]?.maps[head] !== undefined;
  part("maps", "controls").append(make("button", { onclick: () => reveal("rollout") }, "Rollout"));
  SHOW.maps = (finding) => {
    if (!has(finding)) return show({ ...finding, section: "heat" });
    choose(inputs, DATA.inputs.findIndex((input) => input.dataset === finding.dataset));
    return reveal(finding.layer, finding.head);
  };
  const first = DATA.findings.find((finding) => finding.dataset === DATA.inputs[0].dataset && has(finding));
  return first ? open(first.layer, first.head) : open(Object.keys(DATA.inputs[0].layers)[0]);
}
