"use strict";
// The audit's tab. It is called by page.js, and uses that file's `make` and `table`.

const RECIPE_COLOURS = ["#2b5fb3", "#56b4e9", "#009e73", "#e69f00", "#cc79a7", "#5a6575"];
const percent = (share) => (share > 0 && share < 0.0005 ? "<0.1" : (100 * share).toFixed(1));
const worse = (shares) => Math.max(0, ...Object.values(shares ?? {}));

function shape(tag, attributes, children = []) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...[children].flat());
  return element;
}

// Each has a logarithmic axis from its first tick to its last, and a dot for each layer and recipe.
function auditPanels(audit) {
  const worst = (figure) => (layer, recipe) => {
    const outcomes = layer.products.map((product) => product.recipes[recipe]).filter((one) => "error" in one);
    return outcomes.length ? 100 * Math.max(...outcomes.map(figure)) : undefined;
  };
  return [
    { title: "Error, %", ticks: [0.3, 1, 3, 10, 30, 100], limit: 100 * audit.tolerance, of: worst((one) => one.error) },
    { title: "Underflow, %", ticks: [0.001, 0.01, 0.1, 1, 10, 100], of: worst((one) => worse(one.underflow)) },
    {
      title: "Predicted speed-up on an H100",
      ticks: [0.25, 0.5, 1, 2, 4, 8, 16, 32].filter((tick) => tick <= 4 || audit.layers.some((layer) =>
        Object.values(layer.predicted_seconds).some((time) => layer.predicted_seconds_without_fp8 > time * tick / 2))),
      limit: 1,
      of: (layer, recipe) => layer.predicted_seconds_without_fp8 / layer.predicted_seconds[recipe],
    },
  ];
}

function auditPlot(audit) {
  const [row, top, width, gap] = [18, 42, 240, 48];
  const left = 24 + 7 * Math.min(60, Math.max(...audit.layers.map((layer) => layer.name.length)));
  const bottom = top + row * audit.layers.length;
  const middle = (i) => top + row * (i + 0.5);
  const panels = auditPanels(audit);
  const right = left + panels.length * (width + gap);
  const parts = audit.layers.flatMap((layer, i) => [
    shape("rect", { class: i % 2 ? "odd" : "even", x: 0, y: top + row * i, width: right, height: row }),
    shape("text", { class: audit.advice.inaccurate.includes(layer.name) ? "name bad" : "name", x: left - 16, y: middle(i) },
          layer.name),
  ]);
  panels.forEach(({ title, ticks, limit, of }, number) => {
    const start = left + number * (width + gap);
    const place = (value) =>
      start + width * Math.min(1, Math.max(0, Math.log(value / ticks[0]) / Math.log(ticks.at(-1) / ticks[0])));
    const upright = (value, name) => shape("line", { class: name, x1: place(value), x2: place(value), y1: top, y2: bottom });
    parts.push(shape("text", { class: "title", x: start + width / 2, y: 12 }, title));
    for (const tick of ticks)
      parts.push(upright(tick, "tick"), shape("text", { class: "tick", x: place(tick), y: top - 10 }, `${tick}`));
    if (limit) parts.push(upright(limit, "limit"));
    audit.layers.forEach((layer, i) => audit.recipes.forEach((recipe, r) => {
      const value = of(layer, recipe);
      if (value === undefined) return;
      const cy = middle(i) + 2.2 * (r - (audit.recipes.length - 1) / 2);
      parts.push(shape("circle", { cx: place(value), cy, r: 3.2, fill: RECIPE_COLOURS[r] },
                       shape("title", {}, `${layer.name}, ${recipe}: ${value.toPrecision(3)}`)));
    }));
  });
  return shape("svg", { class: "plot", width: right, height: bottom + 4, role: "img", "aria-label": "The audit by layer" }, parts);
}

function auditView(audit) {
  const findings = audit.findings.map((line) => make("p", line));
  if (!audit.layers.length) return findings;
  const key = audit.recipes.map((recipe, r) => {
    const dot = make("span", "\u25cf ");
    dot.style.color = RECIPE_COLOURS[r];
    return make("span.key", [dot, recipe]);
  });
  const byProduct = (title, heads, cells) => make("details.figures", [
    make("summary", make("b", title)),
    table(["Layer", "Product", ...heads],
          audit.layers.flatMap((layer) => layer.products.map((product) => [layer.name, product.role, ...cells(product)]))),
  ]);
  const measured = (cell) => (product) =>
    audit.recipes.map((recipe) => ("error" in product.recipes[recipe] ? cell(product.recipes[recipe]) : "-"));
  const microseconds = (seconds) => (1e6 * seconds).toFixed(1);
  return [
    ...findings,
    make("pre.options", audit.advice.options),
    make("p", [...key, make("span.quiet", "Each dot is a layer's worst product. What is beyond an axis lies at its end.")]),
    auditPlot(audit),
    byProduct("Error against the unconverted product, in %", [...audit.recipes, "Source"], (product) => [
      ...measured((one) => make(one.error > audit.tolerance ? "span.bad" : "span", percent(one.error)))(product),
      product.source,
    ]),
    byProduct("Values that underflow / saturate, in % of the worse operand", audit.recipes,
              measured((one) => `${percent(worse(one.underflow))} / ${percent(worse(one.saturated))}`)),
    byProduct("Predicted time on an H100 with the casts, in microseconds", ["No FP8", ...audit.recipes], (product) =>
      [product.predicted_seconds_without_fp8, ...audit.recipes.map((recipe) => product.recipes[recipe].predicted_seconds)]
        .map(microseconds)),
  ];
}
