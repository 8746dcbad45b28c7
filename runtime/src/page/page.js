// The data has the rewrites of a graph, an audit, or both.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const rules = new Map(data.rules?.map((rule) => [rule.name, rule]));
const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;

// Strings among the children become text, never markup.
function make(spelling, children = []) {
  const [tag, ...classes] = spelling.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const child of [children].flat()) element.append(child);
  return element;
}

function table(heads, rows) {
  const cell = (item) =>
    typeof item === "number" ? make("td.number", item.toLocaleString("en")) : make("td", item ?? "");
  const head = make("tr", heads.map((text) => make("th", text)));
  return make("table", [head, ...rows.map((row) => make("tr", row.map(cell)))]);
}

function picture(number) {
  if (number < 0) return make("p.quiet", "Not drawn: the page has reached its limit of pictures.");
  const svg = new DOMParser().parseFromString(data.pictures[number], "image/svg+xml");
  for (const title of svg.querySelectorAll("title")) title.remove();
  return make("div.picture", svg.documentElement);
}

function listing(lines) {
  return make("pre", lines.map(([node, text]) => Object.assign(make("div", text), { id: `n${node}` })));
}

const ruleText = (name) => make("pre.rule", rules.get(name).text);
const selected = () => data.rewrites[byId("rewrites").value];

function rewriteView() {
  const rewrite = selected();
  if (!rewrite) return [make("p", data.rewrites.length ? "No rewrite fits the filter." : "No rule fired.")];
  const side = (which, title, lines) =>
    make(`section.${which}`, [
      make("h3", `${title}: ${count(lines.length, "node")}`),
      picture(rewrite[which]),
      lines.length ? listing(lines) : "",
    ]);
  return [
    make("h2", rewrite.rule),
    make("p.quiet", rewrite.source ? `At ${rewrite.source}` : "The file gives no source line."),
    make("div.pair", [side("before", "Matched", rewrite.matched), side("after", "New", rewrite.added)]),
    make("h3", `The rule, from ${rules.get(rewrite.rule).place}`),
    ruleText(rewrite.rule),
  ];
}

function wholeView() {
  const side = (which, title, lines = []) => {
    const graph = data[which];
    const body = "picture" in graph ? picture(graph.picture) : listing(graph.lines);
    const found = lines.map(([node]) => body.querySelector(`#n${node}`)).filter(Boolean);
    for (const element of found) element.classList.add("marked");
    const notes = [];
    if (graph.lines.length < graph.nodes) notes.push(`The first ${graph.lines.length} are listed.`);
    if (found.length < lines.length) notes.push("Some of this rewrite's nodes exist only between the two graphs.");
    const heading = make("h3", `${title}: ${count(graph.nodes, "node")}`);
    return make(`section.${which}`, [heading, body, make("p.quiet", notes.join(" "))]);
  };
  const rewrite = selected();
  return [make("div.pair", [side("before", "Before", rewrite?.matched), side("after", "After", rewrite?.added)])];
}

function missesView() {
  if (!data.misses.length) return [make("p", "No rule came close to matching.")];
  return data.misses.flatMap(({ rule, count: total, sites }) => [
    make("details", [make("summary", make("b", `${rule}: ${count(total, "place")}`)), ruleText(rule)]),
    table(["Node", "Source", "Why not"], sites.map((site) => [make("code", site.node), site.source, site.reason])),
  ]);
}

function planView() {
  const plan = data.plan;
  if (typeof plan === "string") return [make("p", `There is no plan: ${plan}`)];
  const rows = (steps, prefix) =>
    steps.map((step, i) =>
      [`${prefix}${i + 1}`, step.kind, step.bytes_read, step.bytes_written, step.description, step.fallback]);
  const moved = plan.steps.reduce((sum, step) => sum + step.bytes_read + step.bytes_written, 0);
  return [
    make("h2", `${plan.device} (${plan.device_name})`),
    make("p.quiet", `${count(plan.steps.length, "step")}, ${count(moved, "byte")} moved, ` +
                    `${count(plan.peak_bytes, "byte")} at the peak`),
    table(["Step", "Kind", "Bytes read", "Bytes written", "Work", "Fallback"],
          [...rows(plan.setup, "setup "), ...rows(plan.steps, "")]),
  ];
}

function fp8View() {
  const outcome = (product) =>
    product.reason ? `skipped: ${product.reason}` : `${product.a} x ${product.b}${product.padded ? ", padded" : ""}`;
  const products = [...data.fp8.converted, ...data.fp8.skipped];
  return [
    make("h2", `The ${data.fp8.recipe} recipe, applied before all rewrites`),
    table(["Layer", "Role", "Node", "Source", "Outcome"],
          products.map((one) => [one.layer, one.role, one.node, one.source, outcome(one)])),
  ];
}

const views = new Map(data.rewrites && [
  ["Rewrites", rewriteView], ["Whole graph", wholeView], ["Near misses", missesView], ["Plan", planView],
]);
if (data.fp8) views.set("FP8", fp8View);
if (data.audit) views.set("Audit", () => auditView(data.audit));
let current = data.audit ? "Audit" : "Rewrites";

function show() {
  for (const button of byId("tabs").children) button.ariaCurrent = button.textContent === current ? "page" : null;
  byId("chooser").hidden = ![rewriteView, wholeView].includes(views.get(current));
  byId("view").replaceChildren(...views.get(current)());
  if (views.get(current) !== wholeView) return;
  for (const section of byId("view").querySelectorAll("section"))
    section.querySelector(".marked")?.scrollIntoView({ block: "center", inline: "center" });
}

function listRewrites() {
  const wanted = byId("filter").value.toLowerCase();
  const options = data.rewrites.flatMap((rewrite, i) => {
    const words = [rewrite.rule, rewrite.source, ...rewrite.matched.map(([, text]) => text)];
    return words.join("\n").toLowerCase().includes(wanted) ? [new Option(`${i + 1}. ${rewrite.rule}`, i)] : [];
  });
  byId("rewrites").replaceChildren(...options);
  byId("rewrites").selectedIndex = 0;
  show();
}

function prepareRewrites() {
  const total = [...rules.values()].reduce((sum, rule) => sum + rule.count, 0);
  byId("totals").textContent =
    `${count(data.before.nodes, "node")} to ${data.after.nodes.toLocaleString("en")}, by ${count(total, "rewrite")}` +
    (data.rewrites.length < total ? `, of which the first ${data.rewrites.length} are listed` : "");
  byId("filter").oninput = listRewrites;
  byId("rewrites").onchange = show;
  listRewrites();
  // report.html#12 opens at the twelfth rewrite.
  const linked = Number(location.hash.slice(1)) - 1;
  if (linked in data.rewrites) {
    byId("rewrites").value = linked;
    current = "Rewrites";
  }
}

document.title = `${data.file} - graphopt`;
byId("title").textContent = data.file;
for (const name of views.keys()) {
  const button = byId("tabs").appendChild(make("button", name));
  button.onclick = () => {
    current = name;
    show();
  };
}
if (data.rewrites) prepareRewrites();
show();
