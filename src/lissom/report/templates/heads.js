// The statistics of the heads over whole data sets.

const measured = () => DATA.meanings.filter(([name]) => TABLES.heads.some((row) => (row[name] ?? null) !== null));
const titled = (name) => name.replaceAll("_", " ");
// These span many powers of ten.
const LOGARITHMIC = new Set(["importance", "ablation", "variance"]);

function aboutHead(shown, layer, head) {
  const datasets = distinct(TABLES.heads, "dataset");
  const dataset = datasets.includes(shown) ? shown : datasets[0];
  const [row] = matching(TABLES.heads, { dataset, layer, head });
  if (!row) return [];
  const fact = (name, value, title = "") => make("div", { title }, make("dt", {}, titled(name)), make("dd", {}, value));
  const facts = measured().map(([name, meaning]) => fact(name, number(row[name]), meaning));
  const drivers = matching(TABLES.drivers, { dataset, layer, head });
  const pictures = drivers.map((driver) => DATA.pictures[`${driver.row} ${dataset}`]);
  const figure = (driver, at) => make("figure", {}, make("img", { src: pictures[at], alt: "" }), make("figcaption", {}, driver.input.slice(-40)));
  return [
    make("h3", {}, "Statistics of the data set: ", make("bdi", {}, dataset)),
    make("dl", { class: "facts" }, fact("role", titled(row.role)), facts),
    make("h3", {}, "The inputs from which it reads the most"),
    pictures[0]
      ? make("div", { class: "pictures drivers" }, drivers.map(figure))
      : make("ol", { class: "context" }, drivers.map((driver) => make("li", { dir: "auto" }, driver.input))),
  ];
}

// A table of `rows`, shaded by one column, and its legend.
function heatTable(rows, [down, across, column], corner, heading, clicked) {
  const placed = new Map(rows.map((row) => [`${row[down]} ${row[across]}`, row[column]]));
  const logarithmic = LOGARITHMIC.has(column);
  const values = [...placed.values()].filter((value) => value !== null && (value > 0 || !logarithmic));
  const [low, high] = values.length ? [Math.min(...values), Math.max(...values)] : [0, 0];
  const stretch = logarithmic ? (value) => Math.log(Math.max(value, low, 1e-30)) : (value) => value;
  const sorted = (name) => distinct(rows, name).sort((a, b) => a - b);
  const table = grid(corner, sorted(down), sorted(across), heading, (a, b) => {
    const value = placed.get(`${a} ${b}`) ?? null;
    if (value === null) return null;
    const style = shaded((stretch(value) - stretch(low)) / (stretch(high) - stretch(low) || 1));
    const properties = { class: "cell value", style };
    return clicked ? make("button", { ...properties, onclick: () => clicked(a, b) }, number(value)) : make("span", properties, number(value));
  });
  return [make("div", { class: "overview" }, table), legend(low, high, logarithmic ? "(logarithmic scale)" : "")];
}

function startHeat() {
  const names = measured().map(([name]) => name);
  const datasets = chooser("heat", "Data set", distinct(TABLES.heads, "dataset"), draw);
  const statistics = chooser("heat", "Statistic", names, draw, names.map(titled));

  function draw() {
    const [dataset, statistic] = [datasets.value, statistics.value];
    const open = (layer, head) => show({ section: "maps", dataset, layer, head, statistic });
    const table = heatTable(matching(TABLES.heads, { dataset }), ["layer", "head", statistic], "Head", (layer) => `Layer ${layer}`, open);
    part("heat", "panel").replaceChildren(make("p", {}, `${new Map(DATA.meanings).get(statistic)}.`), ...table);
  }

  SHOW.heat = (finding) => {
    choose(datasets, finding.dataset);
    choose(statistics, finding.statistic);
    draw();
  };
  draw();
}

function startSimilarity() {
  const datasets = chooser("similarity", "Data set", distinct(TABLES.heads, "dataset"), draw);
  const layers = chooser("similarity", "Layer", distinct(TABLES.heads, "layer"), draw);

  function draw() {
    const rows = matching(TABLES.similarity, { dataset: datasets.value, layer: layers.value });
    part("similarity", "panel").replaceChildren(...heatTable(rows, ["head", "other", "similarity"], "Head", String));
  }

  SHOW.similarity = (finding) => {
    choose(datasets, finding.dataset);
    choose(layers, finding.layer);
    draw();
  };
  draw();
}
