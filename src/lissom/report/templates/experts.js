// Where tokens are routed. There are more experts than colours, so each is also numbered.

const expertColour = (expert) => DATA.colours[expert % (DATA.colours.length - 1)];

function startRoute() {
  const routed = DATA.inputs.filter((input) => input.route);
  const inputs = chooser("route", "Text", [...routed.keys()], () => draw(0), routed.map(inputName));
  const layers = chooser("route", "Layer", Object.keys(routed[0].route), () => draw(current));
  const text = make("div", { class: "text", tabindex: 0, "aria-label": "Tokens; the arrow keys choose one" });
  const [buttons, readout] = [make("div", { class: "experts" }), make("p", { class: "readout", "aria-live": "polite" })];
  let [current, chosen] = [0, null];

  function point(at) {
    const { tokens, route } = routed[inputs.value];
    const { experts, weights } = route[layers.value];
    text.children[current]?.classList.remove("current");
    current = clamp(at, tokens.length);
    text.children[current].classList.add("current");
    const own = experts[current].map((expert, rank) => `${expert} (${(weights[current][rank] / 1000).toFixed(2)})`);
    readout.textContent = `Token ${current} “${spelt(tokens[current])}” goes to experts ${own.join(", ")}.`;
  }

  function draw(at) {
    const { tokens, route } = routed[inputs.value];
    const { experts, weights } = route[layers.value];
    const heaviest = Math.max(...weights.map((own) => own[0]));
    const token = (piece, place) => {
      const stripe = experts[place].map((expert, rank) => make("span", { style: { flex: weights[place][rank], background: expertColour(expert) } }));
      const weight = weights[place][experts[place].indexOf(chosen)];
      const style = chosen === null ? { background: `${expertColour(experts[place][0])}44` } : weight === undefined ? { opacity: 0.4 } : shaded(weight / heaviest);
      const under = [make("span", { class: "stripe" }, stripe), make("small", {}, String(experts[place][0]))];
      return make("span", { class: "token", style, onclick: () => point(place) }, make("bdi", {}, spelt(piece)), under);
    };
    text.replaceChildren(...tokens.map(token));
    for (const button of buttons.children) button.ariaPressed = button.textContent === String(chosen);
    scale.replaceChildren(chosen === null ? "" : legend(0, heaviest / 1000, `(weight of expert ${chosen})`));
    point(at);
  }

  const scale = make("div");
  for (const expert of distinct(TABLES.experts, "expert")) {
    const onclick = () => {
      chosen = chosen === expert ? null : expert;
      draw(current);
    };
    buttons.append(make("button", { style: { borderColor: expertColour(expert) }, onclick, "aria-label": `Expert ${expert}` }, String(expert)));
  }
  onArrows(text, (down, across) => point(current + down + across));
  part("route", "panel").append(buttons, text, scale, readout);
  draw(0);
}

function startLoad() {
  const datasets = chooser("load", "Data set", distinct(TABLES.experts, "dataset"), draw);
  const layers = chooser("load", "Layer", distinct(TABLES.experts, "layer"), draw);

  function draw() {
    const wanted = { dataset: datasets.value, layer: layers.value };
    const [experts, tokens] = [matching(TABLES.experts, wanted), matching(TABLES.expert_tokens, wanted)];
    const most = Math.max(...experts.map((row) => row.share));
    const bar = (share) =>
      make("span", { class: "share" }, make("span", { style: { width: percent(share / most) } }), make("i", { style: { left: percent(1 / experts.length / most) } }));
    const inContext = (row) => make("div", { class: "context", dir: "auto" }, row.before && spelt(row.before), make("mark", {}, spelt(row.token)), row.after && spelt(row.after));
    const characteristic = (own) => {
      const names = own.map((row) => make("bdi", {}, make("mark", {}, spelt(row.token)), " "));
      return own.length ? make("details", {}, make("summary", {}, names), own.map(inContext)) : "";
    };
    const rows = experts.map((row) => [
      String(row.expert),
      [bar(row.share), row.share ? percent(row.share) : "unused"],
      row.contribution === null ? "" : percent(row.contribution),
      characteristic(matching(tokens, { expert: row.expert })),
    ]);
    const pairs = matching(TABLES.expert_pairs, wanted).map((row) => [`${row.expert} and ${row.other}`, percent(row.together), number(row.lift)]);
    const tables = [listing(["Expert", "Share", "Contribution", "Characteristic tokens"], rows), listing(["Fire together", "Tokens", "Times chance"], pairs)];
    part("load", "panel").replaceChildren(make("div", { class: "beside" }, tables.map((table) => make("div", { class: "scroll", tabindex: 0 }, table))));
  }

  SHOW.load = (finding) => {
    choose(datasets, finding.dataset);
    choose(layers, finding.layer);
    draw();
  };
  draw();
}

function startDifferences() {
  const layers = chooser("differences", "Layer", distinct(TABLES.differences, "layer"), draw);
  const points = (share) => (100 * share).toFixed(1);

  function draw() {
    const pairs = matching(TABLES.differences, { layer: layers.value }).map(({ a, b, layer, divergence, p }) => {
      const rows = matching(TABLES.carriers, { a, b, layer }).map((row) => [
        String(row.expert),
        percent(row.divergence / (divergence || 1), 0),
        `${points(row.difference)} (${points(row.low)} to ${points(row.high)})`,
      ]);
      const title = make("p", {}, make("bdi", {}, a), " less ", make("bdi", {}, b), `: ${number(divergence)} bits, p = ${number(p)}`);
      return make("div", {}, title, listing(["Expert", "Of the bits", "Points of share (95% interval)"], rows));
    });
    part("differences", "panel").replaceChildren(make("div", { class: "beside" }, pairs));
  }

  SHOW.differences = (finding) => {
    choose(layers, finding.layer);
    draw();
  };
  draw();
}
